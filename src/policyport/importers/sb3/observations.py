"""The way from each observation port to what a Stable-Baselines3 policy reads.

Training wraps an environment in VecNormalize and VecFrameStack, in either order, and then VecTransposeImage.
"""

from dataclasses import dataclass

import numpy as np
from torch import nn

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.ports import observation_leaves
from policyport.importers.options import ImportOptions
from policyport.importers.readers.limits import listing
from policyport.importers.sb3.model import Wrappers
from policyport.importers.sb3.normalizer import Moments, Normalization
from policyport.models.blocks.layers import Normalizer, OneHot, Permute, Reshape, ToFloat
from policyport.models.step.views import View

_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (2, 0, 1), (1, 2, 0)


@dataclass(frozen=True)
class Stack:
    """`count` frames joined along `axis` (0 or -1), oldest first."""

    count: int
    axis: int
    repeats_first: bool

    def frame(self, stacked: spaces.Box) -> spaces.Box:
        """VecFrameStack makes its bounds by repeating each of a frame's."""
        picks = range(0, stacked.shape[self.axis], self.count)
        low, high = (bound.take(picks, self.axis) for bound in stacked.bounds())
        if self.repeats_first and self.axis == 0 and len(low) == 1 and low.ndim > 1:
            low, high = low[0], high[0]  # gymnasium's FrameStackObservation stacks on a new axis.
        return spaces.Box.between(low, high, low.shape, stacked.dtype)

    def join(self, stacked: spaces.Box) -> list[nn.Module]:
        """[B, count, *frame] -> [B, *stacked]."""
        rank = len(stacked.shape)
        before_last: list[nn.Module] = [Permute([0, *range(2, rank + 1), 1, rank + 1])]
        return [*(before_last if self.axis else []), Reshape(stacked.shape)]


@dataclass(frozen=True)
class Observation:
    port: str
    # As the policy saw it.
    space: spaces.Leaf
    stack: Stack | None = None
    # In the policy's layout: of one frame, or of the whole space.
    moments: Moments | None = None
    clip: float | None = None
    channels_last: bool = False
    # Otherwise the network gets the indices themselves.
    one_hot: bool = True

    @property
    def column(self) -> str:
        """What the network reads: the port, or a view of its last frames."""
        return self.port if self.stack is None else f"frames.{self.port}"

    @property
    def normalizes_stack(self) -> bool:
        return self.stack is not None and self.moments is not None and self.moments.mean.shape == self.space.shape

    def port_space(self) -> spaces.Leaf:
        space = self.space
        if not isinstance(space, spaces.Box):
            return space
        space = space if self.stack is None else self.stack.frame(space)
        if self.moments is not None and self.moments.of_pixels and space.high == self.clip:
            space = spaces.Box.between(0, 255, space.shape, np.uint8)
        if self.channels_last:
            low, high = (bound.transpose(_TO_CHANNELS_LAST) for bound in space.bounds())
            space = spaces.Box.between(low, high, low.shape, space.dtype)
        return space

    def encoder(self, float64: bool) -> nn.Module:
        """The port -> one frame of floats in the policy's layout."""
        if isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete):
            return OneHot(*spaces.categories(self.space)) if self.one_hot else nn.Identity()
        first: nn.Module = ToFloat()
        if self.moments is not None and not self.normalizes_stack:
            order = _TO_CHANNELS_LAST if self.channels_last else range(self.moments.mean.ndim)
            mean, std = self.moments.mean.transpose(order), self.moments.std.transpose(order)
            first = Normalizer.from_statistics(mean, std, self.clip, float64)
        return nn.Sequential(first, Permute([0, 3, 1, 2])) if self.channels_last else first

    def views(self) -> dict[str, View]:
        if self.stack is None:
            return {}
        shift = f"{1 - self.stack.count}:0"
        return {self.column: View(self.port, shift, obs_padding="repeat" if self.stack.repeats_first else "zeros")}

    def preprocessing(self, normalize_images: bool) -> list[nn.Module]:
        """The column -> what the features extractor takes."""
        layers = self.stack.join(self.space) if self.stack and isinstance(self.space, spaces.Box) else []
        if self.moments is not None and self.normalizes_stack:
            layers.append(Normalizer.from_statistics(self.moments.mean, self.moments.std, self.clip))
        return [*layers, ToFloat(255)] if normalize_images and is_image(self.space) else layers


def is_image(space: spaces.Leaf) -> bool:
    """Stable-Baselines3's own test."""
    return (
        isinstance(space, spaces.Box)
        and len(space.shape) == 3
        and (space.dtype, space.low, space.high) == ("uint8", 0, 255)
    )


def plan_observations(
    space: spaces.Space, normalization: Normalization | None, wrappers: Wrappers, options: ImportOptions
) -> list[Observation]:
    """In the order in which the policy joins them."""
    leaves = observation_leaves(space)
    ports = [f"obs.{key}" for key in space.spaces] if isinstance(space, spaces.Dict) else ["obs"]
    normalization = normalization or Normalization("", {}, None, {})
    if not all(isinstance(leaves.get(port), spaces.Box) for port in normalization.moments):
        raise InputError(
            f"{normalization.label} normalises {listing(normalization.moments)}, but the policy reads "
            f"{spaces.describe_space(space)}. Name the statistics of this run with --normalizer."
        )
    moments = {port: _in_layout(leaves[port], each) for port, each in normalization.moments.items()}
    per_frame = any(each.mean.shape != leaves[port].shape for port, each in moments.items())
    count = _frame_count(wrappers, options, per_frame)
    planned = []
    for port in ports:
        leaf = leaves[port]
        stack = None if count == 1 else _stack(port, leaf, count, moments.get(port), options)
        last = bool(options.channels_last) and is_image(leaf)
        planned.append(Observation(port, leaf, stack, moments.get(port), normalization.clip, last))
        _require_fit(planned[-1], normalization.label)
    if options.channels_last and not any(each.channels_last for each in planned):
        raise InputError(f"channels_last applies to uint8 images, not to {spaces.describe_space(space)}. Drop it.")
    return planned


def _in_layout(leaf: spaces.Leaf, moments: Moments) -> Moments:
    """Before 1.7 an image could be normalised first and transposed afterwards."""
    shape = moments.mean.shape
    if not is_image(leaf) or len(shape) != 3 or shape[1:] == leaf.shape[1:] or shape[:2] != leaf.shape[1:]:
        return moments
    return Moments(moments.mean.transpose(_TO_CHANNELS_FIRST), moments.std.transpose(_TO_CHANNELS_FIRST))


def _frame_count(wrappers: Wrappers, options: ImportOptions, per_frame: bool) -> int:
    """Frames that were normalised one by one can only be stacked inside: the padding is zero after normalising."""
    given, trained = options.frame_stack, wrappers.frame_stack
    if given is not None and trained is not None and given not in (1, trained):
        raise InputError(f"frame_stack is {given}, but {wrappers.origin} shows {trained}. Use the count of training.")
    count = given or (trained if trained and per_frame else 1)
    if count == 1 and (options.frame_axis or options.frame_padding):
        raise InputError("frame_axis and frame_padding describe a frame stack. Add frame_stack, or drop them.")
    return count


def _stack(port: str, leaf: spaces.Leaf, count: int, moments: Moments | None, options: ImportOptions) -> Stack:
    shape = leaf.shape if isinstance(leaf, spaces.Box) else ()
    axes = [axis for axis in (0, -1)[: len(shape)] if shape[axis] % count == 0]
    if options.frame_axis is not None and len(shape) > 1:
        axes = [axis for axis in axes if axis == (0 if options.frame_axis == "first" else -1)]
    if not axes:
        raise InputError(
            f"{port} is {spaces.describe_space(leaf)}, which does not divide into {count} frames. "
            "Set frame_stack to the count used in training."
        )
    shown = [axis for axis in axes if moments and moments.mean.ndim == len(shape) and _is_frame(moments, shape, axis)]
    # VecFrameStack joins images along their channels and all else along the last axis, and pads with zeros.
    usual = len(shape) == 1 or (is_image(leaf) and min(shape) == shape[0]) or axes == [-1]
    if not (usual or shown or (options.frame_axis and options.frame_padding)):
        raise InputError(
            f"{port} is {spaces.describe_space(leaf)}, and the checkpoint does not record how its frames were stacked. "
            "Give frame_axis and frame_padding: last and zeros for VecFrameStack, first and repeat for gymnasium's "
            "FrameStackObservation."
        )
    return Stack(count, (shown or axes)[0], options.frame_padding == "repeat")


def _is_frame(moments: Moments, stacked: tuple[int, ...], axis: int) -> bool:
    return bool(moments.mean.shape[axis] < stacked[axis])


def _require_fit(observation: Observation, label: str) -> None:
    space, stack, moments = observation.space, observation.stack, observation.moments
    if moments is None or not isinstance(space, spaces.Box):
        return
    if moments.mean.shape not in (space.shape, (stack.frame(space) if stack else space).shape):
        frames, rest = divmod(space.size, max(moments.mean.size, 1))
        hint = f" If training stacked frames after normalising, pass --frame-stack {frames}." * (
            frames > 1 and not rest
        )
        raise InputError(
            f"{label} holds statistics of shape {list(moments.mean.shape)}, but the policy's {observation.port} has "
            f"shape {list(space.shape)}. Name the statistics of this run with --normalizer.{hint}"
        )
