"""Imports `model_N.pt`. It acts as the runner's `get_inference_policy` does, within the run's `clip_actions`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import PositiveFloat
from torch import nn

from policyport.contract.errors import InputError
from policyport.contract.manifest import Source
from policyport.contract.record import Record
from policyport.importers.actor import Actor, activated, flat_policy, recurrent_layers
from policyport.importers.checkpoint import Checkpoint, file_hashes
from policyport.importers.options import ImportOptions
from policyport.importers.rsl_rl.heads import HeadReader
from policyport.importers.rsl_rl.layouts import OUTER_NORMALIZER, Layout, actor_weights, layout_of
from policyport.importers.settings import RunSettings, activation_named, config_file, own_options
from policyport.importers.state_dict import StateDict
from policyport.models.blocks.layers import Normalizer
from policyport.models.blocks.routing import Residual
from policyport.models.step.policy import Policy

# No version records it, and no runner passes another.
_EPSILON = 0.01
_MODELS = ("ActorCritic", "ActorCriticRecurrent", "StudentTeacher", "StudentTeacherRecurrent", "MLPModel", "RNNModel")


class RslRlOptions(Record):
    clip_actions: PositiveFloat | Literal["none"] | None = None
    distribution: str | None = None


def recognises(checkpoint: Checkpoint) -> bool:
    return layout_of(checkpoint.contents) is not None


def load(checkpoint: Checkpoint, options: ImportOptions) -> Policy:
    own, contents, folder = own_options(RslRlOptions, options), checkpoint.contents, checkpoint.path.parent
    layout = layout_of(contents)
    assert layout is not None
    weights = actor_weights(contents, layout, str(checkpoint.path))
    config = config_file(options.config, (folder, folder / "params"), ["agent"])
    run = RunSettings.read(config)
    if run.get(layout.section) is None and run.get("policy") is not None:
        # Isaac Lab still takes the older form of configuration, and converts it after saving it.
        role = layout.section
        layout = layout._replace(section="policy", sizes=f"{role}_hidden_dims", normalizes=f"{role}_obs_normalization")
    model = run.require_known("model", options.algorithm, f"{layout.section}.class_name", _MODELS, "--algorithm")

    core = recurrent_layers(weights, layout.memory) if weights.has(layout.memory) else None
    read_trunk = _residual_mlp if weights.has(f"{layout.mlp}.input_layer") else _mlp
    width, trunk, last = read_trunk(weights, run, layout, options, None if core is None else core.hidden_size)
    width = width if core is None else core.input_size
    normalizer = _normalizer(contents, weights, run, layout, width)
    clip = run.choose("clip_actions", own.clip_actions, "clip_actions", kind=PositiveFloat)
    reader = HeadReader(weights, run, layout.section, options.given_spaces()[1], None if clip == "none" else clip)
    head = reader.read(last, own.distribution)
    weights.require_all_used()
    source = Source(
        name=checkpoint.name,
        library="rsl_rl",
        version=layout.versions,
        model=model,
        files=file_hashes(checkpoint.path, *filter(None, [config])),
        settings=tuple(run.notes),
        left_to_caller=(
            "building obs as the environment does: the order, scales, clipping and history of its terms",
            "turning the action into joint targets: the environment's action scale and offset",
        ),
    )
    return flat_policy(Actor(width, normalizer, core, trunk, head), options, source)


def _mlp(
    weights: StateDict, run: RunSettings, layout: Layout, options: ImportOptions, width: int | None
) -> tuple[int, list[nn.Module], nn.Linear]:
    """The input's width, the hidden layers and the last layer."""
    linears = [weights.linear(f"{layout.mlp}.0", width)]
    while weights.has(name := f"{layout.mlp}.{2 * len(linears)}"):
        linears.append(weights.linear(name, linears[-1].out_features))
    section, custom = layout.section, f"{layout.section}.network_cfg"
    if run.get(custom) is not None:
        section = custom
        if run.get(f"{custom}.last_activation") or not str(run.get(f"{custom}.class_name")).endswith("MLP"):
            raise InputError(f"{run.label} sets {custom} to more than a plain MLP. Pass the file that rsl_rl exports.")
    name = run.activation(options.activation, f"{section}.activation", usual_file="agent.yaml beside it or in params/")
    if name.lower() == "crelu":
        if layout.key == "model_state_dict" and not weights.has(layout.normalizer):
            raise InputError("'crelu' is ReLU in rsl_rl 1.x and CELU in later ones. Give --activation relu or celu.")
        name = "celu"
    run.require_sizes(f"{section}.{layout.sizes}", [linear.out_features for linear in linears[:-1]])
    return linears[0].in_features, activated(linears[:-1], activation_named(name)), linears[-1]


def _residual_mlp(
    weights: StateDict, run: RunSettings, layout: Layout, options: ImportOptions, width: int | None
) -> tuple[int, list[nn.Module], nn.Linear]:
    """The ResidualMLP of 6.x."""
    if options.activation is not None:
        raise InputError("This checkpoint holds a ResidualMLP, which always uses ReLU. Drop the activation.")

    def normed(linear: nn.Linear, norm: str) -> list[nn.Module]:
        return [linear, weights.fill(nn.BatchNorm1d(linear.out_features), norm), nn.ReLU()]

    first = weights.linear("mlp.input_layer", width, bias=False)
    hidden = first.out_features
    layers: list[nn.Module] = [weights.fill(nn.BatchNorm1d(first.in_features), "mlp.input_norm"), first]
    while weights.has(block := f"mlp.blocks.{len(layers) - 2}"):
        wide = weights.linear(f"{block}.linear1", hidden, bias=False)
        narrow = weights.linear(f"{block}.linear2", wide.out_features, hidden, bias=False)
        layers.append(Residual(nn.Sequential(*normed(wide, f"{block}.norm1"), *normed(narrow, f"{block}.norm2"))))
    layers.append(weights.fill(nn.RMSNorm(hidden, eps=1e-6), "mlp.output_norm"))
    return first.in_features, layers, weights.linear("mlp.output_layer", hidden)


def _normalizer(
    contents: Mapping[str, Any], weights: StateDict, run: RunSettings, layout: Layout, width: int
) -> list[nn.Module]:
    prefix, origin = f"{layout.normalizer}.", layout.normalizer
    if not weights.has(layout.normalizer) and contents.get(OUTER_NORMALIZER) not in (None, {}):
        prefix, origin = "", OUTER_NORMALIZER
        weights = StateDict(contents[OUTER_NORMALIZER], f"{weights.label}: {OUTER_NORMALIZER}")
    if prefix and not weights.has(layout.normalizer):
        run.require_no_normalizer(weights.label, f"{layout.section}.{layout.normalizes}", "empirical_normalization")
        return []
    mean, std = (weights.take(f"{prefix}{name}", 1, width)[0] for name in ("_mean", "_std"))
    if (std < 0).any():
        raise InputError(f"{weights.label} holds a negative standard deviation, so it is damaged. Copy it again.")
    weights.skip(f"{prefix}_var", f"{prefix}count")
    if not prefix:
        weights.require_all_used()
    run.note("normalizer", f"(obs - mean) / (std + {_EPSILON})", f"the checkpoint's {origin}")
    return [Normalizer.from_statistics(mean.numpy(), (std + _EPSILON).numpy(), clip=None)]
