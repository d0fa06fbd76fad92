"""Finds what a run left beside its zip: the RL Zoo's config.yml and the VecNormalize statistics."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.ports import Array, observation_leaves
from policyport.importers.checkpoint import file_head
from policyport.importers.folders import entries
from policyport.importers.readers.limits import brief, listing, reading
from policyport.importers.readers.yaml import read_yaml
from policyport.importers.sb3.model import Wrappers
from policyport.importers.sb3.normalizer import Normalization, normalization_of
from policyport.importers.sb3.saved import SavedModel

_CONFIG, _ZOO_STATISTICS = "config.yml", "vecnormalize.pkl"
# The zoo's other saves of a run, which it loads with that run's one config and statistics.
_ZOO_EXTRA = re.compile(r"best_model|rl_model_\d+_steps")
# CheckpointCallback writes PREFIX_N_steps.zip and PREFIX_vecnormalize_N_steps.pkl.
_STEP_STATISTICS = re.compile(r"(.*)_vecnormalize(_\d+_steps)")
_RAW_OBSERVATIONS = re.compile(r"""norm_obs['"]?\s*[=:]\s*(False|0)\b""")
_OVERRIDE = "Name the file with --normalizer, or pass --normalizer none if observations were not normalised."


class Config(NamedTuple):
    path: Path | None = None
    # None where the file does not say.
    normalizes: bool | None = None
    wrappers: Wrappers = Wrappers()


class RunFolder:
    def __init__(self, saved: SavedModel) -> None:
        self._saved, path = saved, saved.path.absolute()
        unpacked = path.is_dir()
        path = path.resolve() if unpacked else path
        self._stem = (path.name if unpacked else path.stem).lower()
        beside = entries(path.parent)
        self._other_stems = {other.stem.lower() for other in beside if other.suffix.lower() == ".zip"} - {self._stem}
        folders = [folder for folder in beside if folder.is_dir() and folder.name.lower() == self._stem]
        if not folders and _ZOO_EXTRA.fullmatch(self._stem):
            folders = [folder for folder in beside if _is_zoo_folder(folder)]
        self._inside = [file for folder in folders for file in entries(folder) if not file.is_dir()]
        self._beside = [file for file in beside if not file.is_dir()]

    def config(self, given: Path | None) -> Config:
        if given is not None:
            return _read_config(given.expanduser())
        for files in (self._inside, self._beside):
            found = [file for file in files if file.name.lower() == _CONFIG]
            if len(found) > 1:
                raise InputError(f"Any of {listing(found)} could be this run's configuration. Name it with --config.")
            if found:
                return _read_config(found[0])
        return Config()

    def normalization(self, config: Config, space: spaces.Space) -> Normalization | None:
        """The statistics that belong to the zip. Where the files disagree or leave it open, the user decides."""
        label, used = self._saved.path, _used_normalizer(self._saved, space)
        expected = used if config.normalizes is None else config.normalizes
        fitting, others = self._statistics_files()
        if not fitting and others and expected is not False:
            raise InputError(f"The statistics beside {label} are named for other saves: {listing(others)}. {_OVERRIDE}")
        if len(fitting) > 1:
            raise InputError(f"Several statistics files could belong to {label}: {listing(fitting)}. {_OVERRIDE}")
        if not fitting:
            if expected:
                evidence = f"{config.path} says" if config.normalizes else "Its last observations show"
                raise InputError(
                    f"{label} has no statistics (such as {_ZOO_STATISTICS}) beside it, and would act wrongly without "
                    f"them. {evidence} that it was trained behind VecNormalize. {_OVERRIDE}"
                )
            return None
        found = normalization_of(fitting[0])
        if found.moments and expected is False and not used:
            evidence = f"{config.path} says" if config.normalizes is False else "it shows"
            raise InputError(
                f"{fitting[0]} lies beside {label}, but {evidence} that training did not normalise. {_OVERRIDE}"
            )
        return found

    def leaves_normalizer_open(self, config: Config) -> bool:
        """With no statistics found, whether training may still have used some.

        An off-policy zip keeps one step's raw and normalised observations, or else two raw ones in a row.
        """
        saved = self._saved
        seen, raw = saved.field("_last_obs"), saved.field("_last_original_obs")
        if config.normalizes is not None or raw is None:
            return False
        parts = seen.values() if isinstance(seen, dict) else [seen]
        return any(not isinstance(part, np.ndarray) or _may_be_normalized(part, saved) for part in parts)

    def _statistics_files(self) -> tuple[list[Path], list[Path]]:
        """Those that could belong to the zip, and those named after another."""
        files = [file for file in (*self._inside, *self._beside) if _holds_statistics(file)]
        same_step = [file for file in files if _step_owner(file) == self._stem]
        others = [file for file in files if self._owner(file) not in (None, self._stem)]
        return same_step or [file for file in files if file not in others], others

    def _owner(self, file: Path) -> str | None:
        """The zip that a file is named after: the longest that fits, so `ppo_2_norm` is not `ppo`'s."""
        name = _words(file.stem)
        owners = [stem for stem in (self._stem, *self._other_stems) if _words(stem) in name]
        return _step_owner(file) or max(owners, key=len, default=None)


def _words(name: str) -> str:
    return "_" + re.sub(r"[\W_]+", "_", name.lower()) + "_"


def _step_owner(file: Path) -> str | None:
    match = _STEP_STATISTICS.fullmatch(file.stem.lower())
    return None if match is None else match[1] + match[2]


def _is_zoo_folder(folder: Path) -> bool:
    """The zoo's ENV/ holds a run's settings and no model. A folder with a model is another run."""
    has_settings = any(os.access(folder / name, os.R_OK) for name in (_ZOO_STATISTICS, _CONFIG))
    return has_settings and not any(file.suffix.lower() == ".zip" for file in entries(folder))


def _holds_statistics(file: Path) -> bool:
    """By name too, so that a damaged file is reported and not passed over. A replay buffer is never read."""
    if re.search(r"vec.?norm|normali[sz]", file.stem, re.IGNORECASE) and file.suffix.lower() == ".pkl":
        return True
    if file.suffix.lower() not in (".pkl", ".pickle", ".p", "") or not (file.is_file() and os.access(file, os.R_OK)):
        return False
    with reading(str(file), "a file"), file.open("rb") as stream:
        head = stream.read(128)
    return head.startswith(b"\x80") and b"VecNormalize" in head


def _read_config(path: Path) -> Config:
    file_head(path)
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise InputError(f"{path} holds {brief(values)}, not a run's settings. Name the right file with --config.")
    stack = values.get("frame_stack") or 1
    if not isinstance(stack, int):
        raise InputError(f"{path} gives frame_stack as {brief(stack)}. Write it as a whole number.")
    names = (*_wrapper_names(values.get("env_wrapper")), *_wrapper_names(values.get("vec_env_wrapper")))
    return Config(path, _normalizes(values, path), Wrappers(path.name, names, stack if stack > 1 else None))


def _normalizes(values: dict[Any, Any], path: Path) -> bool | None:
    match values.get("normalize"):
        case None:
            return False if "n_timesteps" in values and "policy" in values else None  # The zoo's default.
        case int(flag):
            return bool(flag)
        case dict(arguments):
            return bool(arguments.get("norm_obs", True))
        case str(code) if code.strip().lower() in ("true", "false"):
            return code.strip().lower() == "true"
        case str(code) if code.strip().startswith(("dict", "{")):  # Python that the zoo passes to eval.
            return not _RAW_OBSERVATIONS.search(code)
    raise InputError(f"{path} gives normalize as {brief(values['normalize'])}. Write true, false or its arguments.")


def _wrapper_names(listed: Any) -> list[str]:
    """The zoo takes one wrapper or a list, each a class name or {name: arguments}."""
    names = []
    for wrapper in listed if isinstance(listed, list | tuple) else [listed] if listed else []:
        for name, arguments in wrapper.items() if isinstance(wrapper, dict) else [(wrapper, None)]:
            names.append(str(name)[:200] + (f" {brief(arguments)}" if arguments else ""))
    return names


def _used_normalizer(saved: SavedModel, space: spaces.Space) -> bool | None:
    """What the zip's own record of its last step shows, if anything.

    On-policy algorithms keep `_last_original_obs` only behind a VecNormalize. Off-policy ones always keep it,
    and there a normaliser shows only where it changed an observation's type or took it out of bounds.
    """
    seen, raw = saved.field("_last_obs"), saved.field("_last_original_obs")
    if raw is None:
        return None if seen is None else False
    on_policy, leaves = "buffer_size" not in saved.data, observation_leaves(space)
    pairs = {"obs": (seen, raw)}
    if isinstance(raw, dict):
        pairs = {f"obs.{key}": (seen.get(key) if isinstance(seen, dict) else None, raw[key]) for key in raw}
    for port, (after, before) in pairs.items():
        leaf = leaves.get(port)
        if not isinstance(leaf, spaces.Box) or not isinstance(before, np.ndarray):
            continue
        if not isinstance(after, np.ndarray):
            return on_policy or None
        changed = after.dtype != before.dtype or (_within(before, leaf) and not _within(after, leaf))
        if _may_be_normalized(after, saved) and not np.array_equal(after, before) and (on_policy or changed):
            return True
    return None


def _may_be_normalized(observations: Array, saved: SavedModel) -> bool:
    """VecNormalize returns floats, and since 1.0 always float32."""
    return bool(observations.dtype == np.float32 or (observations.dtype == np.float64 and saved.version < (1, 0)))


def _within(observations: Any, box: spaces.Box) -> bool:
    low, high = box.bounds()
    return observations.shape[1:] != box.shape or bool(((observations >= low) & (observations <= high)).all())
