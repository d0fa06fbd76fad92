"""`import_policy`: finds the importer for a source.

An importer of files is a module with `recognises(checkpoint) -> bool` and `load(checkpoint, options)`, and
a row below. An importer of live objects has the same two functions, which take the object.
"""

import os
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from policyport.contract.errors import InputError
from policyport.importers.checkpoint import Checkpoint, Kind
from policyport.importers.folders import checkpoint_in
from policyport.importers.options import ImportOptions
from policyport.importers.readers.archive import Archive, map_file
from policyport.importers.readers.inert import Inert
from policyport.importers.readers.limits import listing
from policyport.models.step.policy import Policy

if TYPE_CHECKING:
    from policyport.importers.foreign import ForeignPolicy


class Importer(NamedTuple):
    # Completes "This option does not apply to ...".
    source: str
    module: str
    # The containers that it is asked about. With none, it takes live objects.
    kinds: tuple[Kind, ...]
    options: tuple[str, ...]

    def code(self) -> ModuleType:
        return import_module(f"policyport.importers.{self.module}")


_SB3_FRAMES = ("frame_stack", "frame_axis", "frame_padding", "channels_last")
_FRAMES = ("frame_stack", "frame_order", "frame_padding")
_SPACES = ("observation_space", "action_space", "env")
_RUN = ("activation", "config", "algorithm", *_SPACES, *_FRAMES, "options")
_SB3_WEIGHTS = ("mlp_extractor.", "action_net.", "actor.latent_pi.", "q_net.q_net.", "quantile_net.quantile_net.")

IMPORTERS: tuple[Importer, ...] = (
    Importer(
        "a Stable-Baselines3 model",
        "sb3.files",
        ("zip", "folder"),
        ("normalizer", "config", "activation", *_SB3_FRAMES),
    ),
    Importer("a live Stable-Baselines3 model", "live.sb3", (), ("normalizer", "env", *_SB3_FRAMES)),
    Importer("a live module", "live.module", (), (*_SPACES, "normalizer", "method", *_SB3_FRAMES)),
    Importer("an rsl_rl checkpoint", "rsl_rl.importer", ("weights",), _RUN),
    Importer("an rl_games checkpoint", "rl_games.importer", ("weights",), _RUN),
    Importer(
        "a XuanCe checkpoint",
        "xuance.importer",
        ("weights",),
        ("activation", "config", "algorithm", "normalizer", *_SPACES, "options"),
    ),
    Importer(
        "an RLlib checkpoint",
        "rllib.importer",
        ("folder", "pickle", "weights"),
        ("activation", "normalizer", "frame_padding", *_SPACES, "options"),
    ),
    Importer("a model file", "foreign.importer", ("torchscript", "onnx"), (*_SPACES, *_FRAMES, "options")),
)


def import_policy(source: Any, **options: Any) -> "Policy | ForeignPolicy":
    """Turn a checkpoint file, the folder of a run or a live model into a policy that can be exported.

    `options` are the fields of `ImportOptions`. One that does not apply to the source is an error.
    """
    parsed = ImportOptions.parse(options)
    if isinstance(source, str | os.PathLike):
        source = _locate(Path(source).expanduser())
    importer = _importer_for(source)
    if importer is None:
        raise _unrecognised(source)
    parsed.refuse_others(importer.options, importer.source)
    with torch.random.fork_rng(devices=[]):  # Initialising layers must not move the caller's random stream.
        policy: Policy | ForeignPolicy = importer.code().load(source, parsed)
    if parsed.name is not None:
        policy.source = policy.source.model_copy(update={"name": parsed.name})
    return policy


def _locate(path: Path) -> Checkpoint:
    zipped = Path(f"{path}.zip")  # Stable-Baselines3 adds the suffix when it saves and loads.
    checkpoint = Checkpoint.at(zipped if not os.path.lexists(path) and os.path.lexists(zipped) else path)
    if path.name == "policy.pth" and (path.parent / "data").is_file():  # From an unpacked Stable-Baselines3 zip.
        return Checkpoint.at(path.parent)
    if checkpoint.kind == "folder" and _importer_for(checkpoint) is None:
        return checkpoint_in(path, lambda candidate: _importer_for(candidate) is not None)
    return checkpoint


def _importer_for(source: Any) -> Importer | None:
    for importer in IMPORTERS:
        asked = source.kind in importer.kinds if isinstance(source, Checkpoint) else not importer.kinds
        if asked and importer.code().recognises(source):
            return importer
    return None


def _unrecognised(source: Any) -> InputError:
    if not isinstance(source, Checkpoint):
        return InputError(
            f"Cannot import a {type(source).__name__}. Pass a path, a Stable-Baselines3 model or an nn.Module."
        )
    if source.kind == "zip":
        names = Archive(map_file(source.path), str(source.path)).names
        advice = "Unpack it and pass the checkpoint inside."
        if "parameter_list" in names:
            advice = "It is from the TensorFlow Stable Baselines, which is not supported."
        if "archive_format" in names:
            advice = "It is from torch.export. Pass the policy's checkpoint, or its ONNX or TorchScript file."
        return InputError(f"{source.path} is a zip of {listing(names) or 'nothing'}, not a checkpoint. {advice}")
    contents = source.contents
    found = f"a {contents.name if isinstance(contents, Inert) else type(contents).__name__}"
    if isinstance(contents, dict):
        found = f"the keys {listing(contents)}"
        if any(str(key).startswith(_SB3_WEIGHTS) for key in contents) or contents.keys() == {"state_dict", "data"}:
            return InputError(
                f"{source.path} holds a Stable-Baselines3 policy's weights without its class. Pass the whole zip from "
                "model.save, or load the policy and pass the live object to import_policy."
            )
    return InputError(
        f"{source.path} holds {found}, which is not a checkpoint layout that policyport knows. Pass the file that "
        "holds the trained policy. If this is it, load it with its own code and pass the live module: "
        "import_policy(module, observation_space=..., action_space=...)."
    )
