"""Puts a Stable-Baselines3 model and what surrounded it together as one policy, and says what it did."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from policyport.contract import spaces
from policyport.contract.actions import ActionRule, StepOptions
from policyport.contract.manifest import Setting
from policyport.importers.options import ImportOptions
from policyport.importers.precision import with_port_precision
from policyport.importers.sb3.actors import build_network
from policyport.importers.sb3.model import Model, Wrappers
from policyport.importers.sb3.normalizer import Normalization
from policyport.importers.sb3.observations import Observation, is_image, plan_observations
from policyport.models.chain import Chain
from policyport.models.step.encoder import Encoder
from policyport.models.step.policy import Policy

AnySpace = TypeVar("AnySpace", bound=spaces.Space)


def assemble(model: Model, normalization: Normalization | None, wrappers: Wrappers, options: ImportOptions) -> Policy:
    observations = plan_observations(model.observation_space, normalization, wrappers, options)
    network = build_network(model, observations)
    ports = {each.port: _from_zero(each.port_space()) for each in observations}
    space: spaces.Space = ports.get("obs") or spaces.Dict(spaces={p.removeprefix("obs."): ports[p] for p in ports})
    actions, masks = _from_zero(model.action_space), model.kind.algorithm == "MaskablePPO"
    left = [*model.source.left_to_caller, *_left_to_caller(observations, wrappers, masks)]
    if actions != model.action_space:
        left.append("the action space's start: as in Stable-Baselines3, actions count from 0")
    source = model.source.model_copy(
        update={
            "files": {**model.source.files, **(normalization.files if normalization else {})},
            "settings": (*model.source.settings, *_stack_settings(observations[0], wrappers, options)),
            "inside": tuple(_inside(model, observations, network)),
            "left_to_caller": tuple(left),
        }
    )

    def build(float64_ports: tuple[str, ...]) -> Policy:
        encoder = Encoder(list(ports), [each.encoder(each.port in float64_ports) for each in observations])
        step_options = StepOptions(mask=masks)
        return Policy(network, encoder, space, actions, source, options=step_options, float64_ports=float64_ports)

    # A stack that is normalised whole waits in the float32 state, so a wider port would gain it nothing.
    return (build(()) if observations[0].normalizes_stack else with_port_precision(build)).eval()


def normalizer_setting(normalization: Normalization | None, origin: str) -> Setting:
    value = "none"
    if normalization is not None:
        name = next(iter(normalization.files), "VecNormalize")
        value = name if normalization.moments else f"none ({name} normalises rewards only)"
    return Setting(name="normalizer", value=value, origin=origin)


def _from_zero(space: AnySpace) -> AnySpace:
    """Stable-Baselines3 ignores `start`, so the environment was trained on indices from zero."""
    if isinstance(space, spaces.Discrete):
        return space.model_copy(update={"start": 0})  # type: ignore[return-value]
    if isinstance(space, spaces.MultiDiscrete):
        return space.model_copy(update={"start": (0,) * len(space.nvec)})  # type: ignore[return-value]
    return space


def _stack_settings(observation: Observation, wrappers: Wrappers, options: ImportOptions) -> Iterator[Setting]:
    if observation.stack is not None:
        origin = "option" if options.frame_stack else f"{wrappers.origin}, since each frame is normalised first"
        yield Setting(name="frame_stack", value=str(observation.stack.count), origin=origin)
        padding = "repeat" if observation.stack.repeats_first else "zeros"
        origin = "option" if options.frame_padding else "as in VecFrameStack"
        yield Setting(name="frame_padding", value=padding, origin=origin)


def _inside(model: Model, observations: Sequence[Observation], network: Chain) -> Iterator[str]:
    for each in observations:
        if each.moments is not None:
            yield f"normalising {each.port}" + ("" if each.clip is None else f" and clipping it to ±{each.clip:g}")
        if each.channels_last:
            yield f"moving the channels of {each.port} first"
        if each.stack is not None:
            yield f"stacking the last {each.stack.count} frames of {each.port}, kept in state"
        if is_image(each.space) and model.arguments.get("normalize_images", True):
            yield f"dividing {each.port} by 255"
        if isinstance(each.space, spaces.Discrete | spaces.MultiDiscrete):
            yield f"one-hot encoding {each.port}"
    if network.core is not None:
        yield "the actor's LSTM, kept in state"
    yield _action_in_words(model.action_space, network.rule)


def _action_in_words(space: spaces.Space, rule: ActionRule) -> str:
    if not isinstance(space, spaces.Box):
        return "choosing the action from the scores"
    fitting = "rescaling it to its bounds" if rule.rescale else "clipping it to its bounds"
    return f"squashing the action with tanh and {fitting}" if rule.squash else fitting.replace(" it ", " the action ")


def _left_to_caller(observations: Sequence[Observation], wrappers: Wrappers, masks: bool) -> Iterator[str]:
    for name in wrappers.names:
        yield f"the environment wrapper {name} (from {wrappers.origin})"
    if wrappers.frame_stack and observations[0].stack is None:
        count = wrappers.frame_stack
        yield f"stacking {count} frames (from {wrappers.origin}); --frame-stack {count} moves that inside"
    for each in observations:
        if is_image(each.space) and not each.channels_last:
            yield (
                f"giving {each.port} with its channels first, as VecTransposeImage does; "
                "--channels-last moves that inside"
            )
    if masks:
        yield "the mask of allowed actions, from the environment's action_masks()"
