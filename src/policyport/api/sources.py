"""What a SOURCE argument means: a family name, a bundle, or anything that `import_policy` reads."""

import os
from pathlib import Path
from typing import Any

from policyport.contract.bundle import Bundle, file_sha256
from policyport.contract.errors import InputError
from policyport.contract.manifest import FORMAT_FILES, MANIFEST, Setting
from policyport.importers.detect import import_policy
from policyport.importers.foreign import ForeignPolicy
from policyport.importers.options import ImportOptions
from policyport.importers.readers.weights import read_weights
from policyport.models.step.policy import Policy
from policyport.runtime.eager import rebuild

_COMMON_OPTIONS = ("name", "env", "observation_space", "action_space")


def resolve_policy(source: Any, **options: Any) -> Policy | ForeignPolicy:
    """A family takes its own options, spaces or `env`, `weights` and `seed`. A checkpoint takes `ImportOptions`."""
    if isinstance(source, Policy | ForeignPolicy):
        _refuse_options(options, "a policy that is already built")
        return source
    if is_family(source, prefer_family="weights" in options):
        return _family(source, **options)
    if is_bundle(source):
        _refuse_options(options, "a bundle")
        return _rebuilt(Bundle(source))
    if "weights" in options:
        raise InputError(f"Weights load into a family, and {source} is not one. `policyport families` lists them.")
    if _is_bare_name(source) and not (os.path.lexists(source) or os.path.lexists(f"{source}.zip")):
        raise InputError(f"{source} is not a file, a folder or a family. Check the path, or run `policyport families`.")
    known = {name: value for name, value in options.items() if name in ImportOptions.model_fields}
    own = {name: value for name, value in options.items() if name not in known}
    return import_policy(source, **(known | {"options": own} if own else known))


def is_bundle(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and (Path(source) / MANIFEST).is_file()


def is_family(source: Any, prefer_family: bool = False) -> bool:
    """A run's folder is often named after its algorithm, and untrained weights must never stand in for it."""
    if not _is_bare_name(source):
        return False
    from policyport.models.catalogue import FAMILIES  # Reading a checkpoint needs none of them.

    if source not in FAMILIES:
        return False
    if not prefer_family and os.path.lexists(source) and not is_bundle(source):
        raise InputError(
            f"{source} is both a family and a path here. Write ./{source} for the path; "
            "for the family, run from another folder."
        )
    return True


def _is_bare_name(source: Any) -> bool:
    return isinstance(source, str) and source.replace("-", "_").isidentifier()


def _refuse_options(options: dict[str, Any], what: str) -> None:
    if options:
        raise InputError(f"The option {next(iter(options))!r} does not apply to {what}, so drop it.")


def _rebuilt(bundle: Bundle) -> Policy:
    if "eager" not in bundle.formats:
        raise InputError(
            f"{bundle.path} has no {FORMAT_FILES['eager']}: it was made from a model file or someone's own module. "
            "Name that source instead."
        )
    return rebuild(bundle)


def _family(family: str, /, weights: Path | str | None = None, seed: int = 0, **options: Any) -> Policy:
    from policyport.models.build import build_policy, spaces_of
    from policyport.models.weights import load_weights, saved_options

    common = ImportOptions.parse({name: options.pop(name) for name in _COMMON_OPTIONS if name in options})
    given, usual = common.given_spaces(), spaces_of(family)
    if weights is not None and any(needed and not space for space, needed in zip(given, usual, strict=True)):
        raise InputError(
            "Weights do not record their spaces, which decide the action's bounds. "
            "Add --env ID, or both --observation-space and --action-space."
        )
    path = None if weights is None else Path(weights).expanduser()
    state_dict = {} if path is None else read_weights(path)
    options = options if path is None else saved_options(path, family) | options
    policy = build_policy(family, given[0] or usual[0], given[1] or usual[1], seed=seed, **options)
    setting, files = Setting(name="weights", value="untrained", origin=f"initialised with seed {seed}"), {}
    if path is not None:
        load_weights(policy, state_dict)
        setting, files = Setting(name="weights", value=path.name, origin="option"), {path.name: file_sha256(path)}
    source = policy.source
    policy.source = source.model_copy(
        update={"name": common.name or source.name, "settings": (*source.settings, setting), "files": files}
    )
    return policy
