"""What an RLlib model reads at each step: the flat observation, and perhaps earlier steps."""

import math
from typing import Literal, NamedTuple

from torch import nn

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.ports import observation_leaves
from policyport.importers.rllib.networks import Model
from policyport.importers.rllib.saved import ADVICE
from policyport.importers.rllib.values import Filter
from policyport.importers.settings import RunSettings
from policyport.models.blocks.layers import Normalizer, OneHot, Reshape
from policyport.models.step.encoder import Encoder, flat_features
from policyport.models.step.views import View

# Ray 1.2 put zeros before an episode. Later versions repeat its first observation.
Padding = Literal["repeat", "zeros"]


class Inputs(NamedTuple):
    features: Encoder
    # What follows once the features are joined.
    joined: list[nn.Module]
    history: dict[str, View]


def flat_width(space: spaces.Space) -> int:
    return sum(flat_features(leaf)[1] for leaf in observation_leaves(space).values())


def encoder_for(space: spaces.Space, statistics: Filter | None, float64: bool) -> Encoder:
    """RLlib's preprocessor makes one vector, with Dict keys sorted, and its filter reads that."""
    layers, start = [], 0
    leaves = observation_leaves(space)
    for leaf in leaves.values():
        layer, width = flat_features(leaf)
        if statistics is not None:
            mean, std = (x[start : start + width] for x in (statistics.mean, statistics.std))
            normalizer = Normalizer.from_statistics(mean, std, statistics.clip, float64)
            layer = nn.Sequential(Reshape([width]) if isinstance(space, spaces.Box) else layer, normalizer)
        layers.append(layer)
        start += width
    return Encoder(list(leaves), layers, joined=True)


def read_inputs(
    model: Model,
    width: int,
    actions: spaces.Space,
    run: RunSettings,
    reads: tuple[bool | None, bool | None],
    padding: Padding | None,
) -> Inputs:
    """`width` is the flat observation's. `reads` says, if known, whether an LSTM takes the last action and reward."""
    if model.form == "windows":
        return _windows(model, width, actions, run, padding or "repeat")
    if padding is not None:
        raise InputError("This model reads no window of frames, so drop frame_padding.")
    if model.width not in (0, width):
        raise _misfit(model.width, width)
    action_width = _encoded_actions(actions, 1)[1]
    extra = model.side_inputs - (0 if model.width else width)
    fitting = [
        (action, reward)
        for action in (False, True)
        for reward in (False, True)
        if extra == action * action_width + reward and reads[0] in (None, action) and reads[1] in (None, reward)
    ]
    if model.core is None:
        fitting = [(False, False)]
    if len(fitting) != 1:
        raise InputError(
            f"The LSTM reads {extra} numbers beside the observation's features, and the settings do not say which. "
            "Give --lstm-use-prev-action and --lstm-use-prev-reward as in training."
        )
    parts, history = {"obs": nn.Sequential(*model.layers)}, {}
    if fitting[0][0]:
        parts["prev_actions"], history["prev_actions"] = _encoded_actions(actions, 1)[0], View("actions", -1)
    if fitting[0][1]:
        parts["prev_rewards"], history["prev_rewards"] = _rewards(run, 1), View("rewards", -1)
    return Inputs(Encoder(list(parts), list(parts.values()), joined=True), [], history)


def _windows(model: Model, width: int, actions: spaces.Space, run: RunSettings, padding: Padding) -> Inputs:
    """The later of the two frame-stacking models has a second layer, and also reads actions and rewards."""
    is_full = len(model.layers) > 2
    step = width + is_full * (_encoded_actions(actions, 1)[1] + 1)
    frames, rest = divmod(model.width, step)
    if rest or not frames:
        raise _misfit(model.width, step)
    if frames == 1:  # Then only the names of its layers, which are common ones, suggest RLlib's example.
        raise InputError(f"This model reads one frame, so it is not RLlib's frame-stacking model. {ADVICE}")
    run.note("num_frames", frames, "the first layer's width")
    parts = {"prev_n_obs": nn.Sequential(Reshape([frames * width]))}
    history = {"prev_n_obs": View("obs", f"{1 - frames}:0", obs_padding=padding)}
    if is_full:
        parts |= {"prev_n_actions": _encoded_actions(actions, frames)[0], "prev_n_rewards": _rewards(run, frames)}
        history |= {
            "prev_n_actions": View("actions", f"{-frames}:-1"),
            "prev_n_rewards": View("rewards", f"{-frames}:-1"),
        }
    return Inputs(Encoder(list(parts), list(parts.values()), joined=True), model.layers, history)


def _encoded_actions(space: spaces.Space, steps: int) -> tuple[nn.Sequential, int]:
    if isinstance(space, spaces.Box):
        return nn.Sequential(Reshape([steps * space.size])), space.size
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise InputError(f"Actions of {spaces.describe_space(space)} are not supported for RLlib. {ADVICE}")
    choices = spaces.categories(space)[0]
    return nn.Sequential(OneHot(choices * steps)), sum(choices)


def _rewards(run: RunSettings, steps: int) -> nn.Sequential:
    limit = run.get("clip_rewards")
    if limit is True:
        raise InputError(f"This policy reads the sign of its rewards (clip_rewards=True). {ADVICE}")
    limit = abs(run.choose("clip_rewards", None, "clip_rewards", kind=float) or math.inf)
    return nn.Sequential(Reshape([steps]), *([nn.Hardtanh(-limit, limit)] if math.isfinite(limit) else []))


def _misfit(found: int, width: int) -> InputError:
    return InputError(
        f"The model reads {found} numbers, which does not fit observations of {width}. Give the observation space "
        "that training saw."
    )
