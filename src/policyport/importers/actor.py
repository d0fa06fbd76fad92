"""An actor that reads one flat vector, as read from a checkpoint, and the step around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from policyport.contract import spaces
from policyport.contract.actions import ActionRule
from policyport.contract.errors import InputError
from policyport.contract.manifest import Source
from policyport.importers.frames import FrameStack
from policyport.importers.options import ImportOptions
from policyport.importers.state_dict import StateDict, linear_of
from policyport.models.blocks.layers import Normalizer, Reshape, ToFloat
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.blocks.routing import Bypassed
from policyport.models.chain import Chain, Constant
from policyport.models.step.encoder import Encoder
from policyport.models.step.policy import Policy
from policyport.models.step.views import View


@dataclass
class Head:
    """The last layer, and how its result becomes the action."""

    scores: nn.Module
    space: spaces.Space
    rule: ActionRule = field(default_factory=ActionRule)
    log_std: nn.Module | None = None


@dataclass
class Actor:
    """`inputs` -> `core` -> `trunk` -> `head`."""

    width: int
    inputs: list[nn.Module]
    core: Recurrent | Bypassed | None
    trunk: list[nn.Module]
    head: Head


def flat_policy(actor: Actor, options: ImportOptions, source: Source, pixel_divisor: float = 1.0) -> Policy:
    """`source` gains the account of what the step does. A uint8 observation is divided by `pixel_divisor`."""
    stack = FrameStack.from_options(options)
    frames = 1 if stack is None else stack.count
    space = options.given_spaces()[0] or spaces.Box(
        shape=stack.frame_shape((actor.width,)) if stack else (actor.width,)
    )
    if not isinstance(space, spaces.Box) or frames * space.size != actor.width:
        raise InputError(
            f"The checkpoint reads {actor.width} numbers, which does not fit {spaces.describe_space(space)}"
            f"{f' in {frames} frames' if stack else ''}. Give the space that training saw, after any wrappers, or none."
        )
    cast = ToFloat(pixel_divisor if space.dtype == "uint8" else 1.0)
    column, history = "obs", {}
    if stack is not None:
        column, history = "frames", {"frames": _view(stack)}
        source = source.model_copy(update={"settings": (*source.settings, stack.setting())})
    flatten = [Reshape([actor.width])] if stack or len(space.shape) != 1 else []
    features = Encoder([column], [nn.Sequential(*flatten, *actor.inputs)], joined=True)
    head = actor.head
    trunk = nn.Sequential(*actor.trunk)
    network = Chain(features, actor.core, trunk, head.scores, head.rule, head.log_std, history=history)
    source = source.model_copy(update={"inside": _in_words(actor, stack)})
    return Policy(network, Encoder(["obs"], [cast]), space, head.space, source).eval()


def _view(stack: FrameStack) -> View:
    offsets = list(range(1 - stack.count, 1))
    padding = "repeat" if stack.repeats_first else "zeros"
    return View("obs", offsets[::-1] if stack.newest_first else offsets, obs_padding=padding)  # type: ignore[arg-type]


def _in_words(actor: Actor, stack: FrameStack | None) -> tuple[str, ...]:
    space, layers = actor.head.space, {type(layer) for layer in actor.inputs}
    is_bounded = isinstance(space, spaces.Box) and (space.low, space.high) != (None, None)
    steps = {
        "stacking frames, kept in state": stack,
        "clipping obs": nn.Hardtanh in layers,
        "normalising obs": Normalizer in layers,
        "the recurrent layer, whose memory is state": actor.core,
        "squashing the action with tanh": actor.head.rule.squash or actor.head.rule.activation == "tanh",
        "rescaling the action from [-1, 1]": actor.head.rule.rescale,
        "clipping the action to its bounds": is_bounded,
        "choosing the action from the scores": not isinstance(space, spaces.Box),
    }
    return tuple(step for step, present in steps.items() if present)


def action_box(given: spaces.Space | None, size: int, limit: float | None = None) -> spaces.Box:
    """The space that the user gave, or else one within +-`limit`."""
    if given is None:
        bound = math.inf if limit is None else limit
        return spaces.Box.between(-bound, bound, (size,))
    if not isinstance(given, spaces.Box) or given.size != size:
        raise InputError(
            f"The checkpoint gives {size} continuous actions, which does not fit {spaces.describe_space(given)}. "
            "Give the action space of its environment."
        )
    return given


def recurrent_layers(weights: StateDict, prefix: str) -> Recurrent:
    """An nn.GRU has three gates, and an nn.LSTM four."""
    rows, hidden = weights.take(f"{prefix}.weight_hh_l0", None, None).shape
    return weights.recurrent("gru" if rows == 3 * hidden else "lstm", prefix, None)


def activated(linears: Sequence[nn.Linear], activation: type[nn.Module]) -> list[nn.Module]:
    return [layer for linear in linears for layer in (linear, activation())]


def halves(layer: nn.Linear) -> tuple[nn.Linear, nn.Linear]:
    """Two layers from one that gives a mean and then a spread, so that a greedy step computes only the mean."""
    if layer.out_features % 2:
        raise InputError(
            f"The last layer has {layer.out_features} outputs, which is not two for each action. "
            "Check that the configuration belongs to this checkpoint."
        )
    first, second = map(linear_of, layer.weight.detach().chunk(2), layer.bias.detach().chunk(2))
    return first, second


def affine(size: int, scale: ArrayLike | Tensor, shift: ArrayLike | Tensor) -> nn.Linear:
    scales, shifts = (torch.as_tensor(x, dtype=torch.float32).expand(size).clone() for x in (scale, shift))
    return linear_of(torch.diag(scales), shifts)


def constant(row: Tensor) -> Constant:
    layer = Constant(len(row))
    layer.load_state_dict({"value": row[None]})
    return layer
