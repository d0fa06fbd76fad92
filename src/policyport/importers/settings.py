"""What decides an action but is not in the weights: a run's configuration file, and the user's options."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import nn

from policyport.contract.errors import InputError
from policyport.contract.manifest import Setting
from policyport.contract.record import Record, first_problem
from policyport.importers.checkpoint import file_head
from policyport.importers.folders import entries
from policyport.importers.options import ImportOptions
from policyport.importers.readers.limits import brief, listing
from policyport.importers.readers.yaml import read_yaml
from policyport.models.blocks.layers import ACTIVATIONS

# Our names, and what libraries call the same functions.
_ACTIVATIONS = {name.replace("_", ""): kind for name, kind in ACTIVATIONS.items()}
_ACTIVATIONS |= {"celu": nn.CELU, "lrelu": nn.LeakyReLU, "swish": nn.SiLU, "none": nn.Identity, "linear": nn.Identity}


def own_options[Own: Record](kind: type[Own], options: ImportOptions) -> Own:
    """The options that only one importer knows."""
    given = options.options or {}
    for name in sorted(given.keys() - kind.model_fields.keys()):
        raise InputError(f"Unknown option {name!r} for this source. Its own are: {', '.join(kind.model_fields)}.")
    try:
        return kind(**given)
    except ValidationError as error:
        raise InputError(f"Cannot use the option {first_problem(error)}.") from error


def activation_named(name: str) -> type[nn.Module]:
    kind = _ACTIVATIONS.get(name.lower().replace("_", ""))
    if kind is None:
        raise InputError(f"Unknown activation {brief(name)}. Give --activation as one of: {', '.join(ACTIVATIONS)}.")
    return kind


def config_file(given: Path | None, folders: Iterable[Path], names: Collection[str]) -> Path | None:
    """The YAML file with one of these stems, in any letter case."""
    if given is not None:
        return given.expanduser()
    wanted = {f"{name}{suffix}".lower() for name in names for suffix in (".yaml", ".yml")}
    found = [path for folder in folders if folder.is_dir() for path in entries(folder) if path.name.lower() in wanted]
    if any(read_yaml(other) != read_yaml(found[0]) for other in found[1:]):
        raise InputError(f"{listing(found)} differ, and each could describe this run. Choose one with --config.")
    return next(iter(found), None)


class RunSettings:
    """Looks settings up by dotted key, and notes for the manifest where each came from."""

    def __init__(self, values: Any, label: str | None) -> None:
        """`label` is the configuration's name, and None if the run has none."""
        if label is not None and not isinstance(values, Mapping):
            raise InputError(f"{label} holds {brief(values)}, not a run's settings. Name the right file with --config.")
        self.values, self.label, self.notes = values, label, list[Setting]()

    @classmethod
    def read(cls, path: Path | None) -> "RunSettings":
        if path is None:
            return cls({}, None)
        file_head(path)
        return cls(read_yaml(path), path.name)

    def get(self, key: str, kind: Any = Any) -> Any:
        """None if it is absent. Isaac Lab writes a setting that was never made as an empty mapping."""
        value = self.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        if value is None or (isinstance(value, Mapping) and not value):
            return None
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise InputError(
                f"{self.label} sets {key} to {brief(value)} ({first_problem(error)}). Correct it."
            ) from error

    def choose(self, name: str, given: Any, *keys: str, kind: Any = Any) -> Any:
        """The option if it is given, or else the first of these keys that is set, or None."""
        key = next((key for key in keys if self.get(key) is not None), None)
        if given is not None:
            overridden = "" if key is None or self.get(key) == given else f", in place of {brief(self.get(key))}"
            return self.note(name, given, f"option{overridden}")
        return None if key is None else self.note(name, self.get(key, kind), f"{self.label}: {key}")

    def note(self, name: str, value: Any, origin: str) -> Any:
        self.notes.append(Setting(name=name, value=str(value), origin=origin))
        return value

    def activation(self, given: str | None, *keys: str, usual_file: str) -> str:
        name = self.choose("activation", given, *keys, kind=str)
        if name is None:
            missing = f"there is no {usual_file}" if self.label is None else f"{self.label} does not set {keys[0]}"
            raise InputError(
                f"The checkpoint does not record its activation, and {missing}. Give the one used in training, as in "
                '--activation elu (activation="elu" in Python), or name the run\'s configuration with --config.'
            )
        return name

    def require_known(self, name: str, given: str | None, key: str, known: Collection[str], option: str) -> Any:
        """A class of the user's own may compute anything from the same weights."""
        chosen = self.choose(name, given, key, kind=str)
        short = None if chosen is None else chosen.replace(":", ".").rpartition(".")[2]
        if short is not None and short not in known:
            raise InputError(
                f"The {name} {brief(chosen)} is none of the library's own ({', '.join(known)}). Pass the file that "
                f"its project exports, or the live module. If it acts exactly as one of those, name it with {option}."
            )
        return short

    def require_no_normalizer(self, checkpoint: str, *keys: str) -> None:
        """For a checkpoint without statistics. The first of `keys` that is set says whether it should have some."""
        if next((value for key in keys if (value := self.get(key, bool)) is not None), False):
            raise InputError(
                f"{self.label} says that observations were normalised, but {checkpoint} holds no statistics. "
                "Pass the checkpoint as training saved it, or name the configuration of this run with --config."
            )
        self.note("normalizer", "none", "the checkpoint holds no statistics")

    def require_sizes(self, key: str, found: list[int]) -> None:
        """A configuration from another run would lend this one its activation. -1 stands for the input's width."""
        listed = self.get(key, list[int])
        if listed is not None and (len(listed) != len(found) or any(a not in (b, -1) for a, b in zip(listed, found))):  # noqa: B905
            raise InputError(
                f"{self.label} sets {key} to {brief(listed)}, but the checkpoint's layers are {found}. "
                "Name the configuration of this run with --config."
            )
