"""Puts a Stable-Baselines3 model and what surrounded it together as one policy."""

from collections.abc import Iterator, Sequence

from policyport.contract import spaces
from policyport.contract.actions import StepOptions
from policyport.importers.options import ImportOptions
from policyport.importers.sb3.actors import build_network
from policyport.importers.sb3.model import Model, Wrappers
from policyport.importers.sb3.normalizer import Normalization
from policyport.importers.sb3.observations import Observation, is_image, plan_observations
from policyport.importers.sb3.step import described, extended, policy_around
from policyport.models.step.policy import Policy


def assemble(model: Model, normalization: Normalization | None, wrappers: Wrappers, options: ImportOptions) -> Policy:
    observations = plan_observations(_from_zero(model.observation_space), normalization, wrappers, options)
    network = build_network(model, observations)
    actions, masks = _from_zero(model.action_space), model.kind.algorithm == "MaskablePPO"
    left = list(_images_left_to_caller(observations))
    if masks:
        left.append("the mask of allowed actions, from the environment's action_masks()")
    if actions != model.action_space:
        left.append("the action space's start: as in Stable-Baselines3, actions count from 0")
    inside = [*_preprocessing_in_words(model, observations), *["the actor's LSTM, kept in state"] * bool(network.core)]
    source = extended(model.source, inside=inside, left_to_caller=left)
    source = described(source, observations, wrappers, options, actions, network.rule)
    return policy_around(network, observations, actions, source, StepOptions(mask=masks))


def _from_zero(space: spaces.Space) -> spaces.Space:
    """Stable-Baselines3 ignores `start`, so training exchanged indices from zero with the environment."""
    match space:
        case spaces.Discrete():
            return space.model_copy(update={"start": 0})
        case spaces.MultiDiscrete():
            return space.model_copy(update={"start": (0,) * len(space.nvec)})
        case spaces.Dict():
            return spaces.Dict(spaces={key: _from_zero(part) for key, part in space.spaces.items()})
    return space


def _preprocessing_in_words(model: Model, observations: Sequence[Observation]) -> Iterator[str]:
    for each in observations:
        if is_image(each.space) and model.arguments.get("normalize_images", True):
            yield f"dividing {each.port} by 255"
        if isinstance(each.space, spaces.Discrete | spaces.MultiDiscrete):
            yield f"one-hot encoding {each.port}"


def _images_left_to_caller(observations: Sequence[Observation]) -> Iterator[str]:
    for each in observations:
        if is_image(each.space) and not each.channels_last:
            yield f"putting the channels of {each.port} first, as VecTransposeImage does (or use --channels-last)"
