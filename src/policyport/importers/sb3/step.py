"""The step around a network whose observations have been planned, and the manifest's account of it."""

from collections.abc import Iterator, Mapping, Sequence

from policyport.contract import spaces
from policyport.contract.actions import ActionRule, StepOptions
from policyport.contract.manifest import Setting, Source
from policyport.importers.options import ImportOptions
from policyport.importers.precision import with_port_precision
from policyport.importers.sb3.model import Wrappers
from policyport.importers.sb3.normalizer import Normalization
from policyport.importers.sb3.observations import Observation
from policyport.models.network import Network
from policyport.models.step.encoder import Encoder
from policyport.models.step.policy import Policy


def policy_around(
    network: Network, observations: Sequence[Observation], actions: spaces.Space, source: Source, options: StepOptions
) -> Policy:
    ports = {each.port: each.port_space() for each in observations}
    space = ports.get("obs") or spaces.Dict(spaces={port.removeprefix("obs."): ports[port] for port in ports})

    def build(float64_ports: tuple[str, ...]) -> Policy:
        encoder = Encoder(list(ports), [each.encoder(each.port in float64_ports) for each in observations])
        return Policy(network, encoder, space, actions, source, options=options, float64_ports=float64_ports)

    # A stack that is normalised whole waits in the float32 state, so a wider port would gain it nothing.
    narrow = any(each.normalizes_stack for each in observations)
    return (build(()) if narrow else with_port_precision(build)).eval()


def extended(
    source: Source,
    files: Mapping[str, str] | None = None,
    settings: Sequence[Setting] = (),
    inside: Sequence[str] = (),
    left_to_caller: Sequence[str] = (),
) -> Source:
    return source.model_copy(
        update={
            "files": {**source.files, **(files or {})},
            "settings": (*source.settings, *settings),
            "inside": (*source.inside, *inside),
            "left_to_caller": (*source.left_to_caller, *left_to_caller),
        }
    )


def with_normalizer(source: Source, normalization: Normalization | None, origin: str) -> Source:
    if normalization is None:
        return extended(source, settings=[Setting(name="normalizer", value="none", origin=origin)])
    name = next(iter(normalization.files), normalization.label)
    value = name if normalization.moments else f"none ({name} normalises rewards only)"
    return extended(source, normalization.files, [Setting(name="normalizer", value=value, origin=origin)])


def described(
    source: Source,
    observations: Sequence[Observation],
    wrappers: Wrappers,
    options: ImportOptions,
    actions: spaces.Space,
    rule: ActionRule,
) -> Source:
    """What is done to observations goes before what `source` says of the network, and the action after it."""
    stack = observations[0].stack
    left = [f"the environment wrapper {name} (from {wrappers.origin})" for name in wrappers.names]
    if wrappers.unseen:
        left.append("any normaliser or wrapper of the training environment, which was not given (pass env=)")
    if wrappers.frame_stack and stack is None:
        count = wrappers.frame_stack
        left.append(f"stacking {count} frames (from {wrappers.origin}; or use --frame-stack {count})")
    settings = []
    if stack is not None:
        origin = "option" if options.frame_stack else f"{wrappers.origin}, since each frame is normalised first"
        settings.append(Setting(name="frame_stack", value=str(stack.count), origin=origin))
        origin = "option" if options.frame_padding else "as in VecFrameStack"
        settings.append(
            Setting(name="frame_padding", value="repeat" if stack.repeats_first else "zeros", origin=origin)
        )
    inside = (*_observations_in_words(observations), *source.inside, _action_in_words(actions, rule))
    ordered = source.model_copy(update={"inside": inside, "left_to_caller": (*left, *source.left_to_caller)})
    return extended(ordered, settings=settings)


def _observations_in_words(observations: Sequence[Observation]) -> Iterator[str]:
    for each in observations:
        if each.moments is not None:
            yield f"normalising {each.port}" + ("" if each.clip is None else f" and clipping it to +-{each.clip:g}")
        if each.channels_last:
            yield f"moving the channels of {each.port} first"
        if each.stack is not None:
            yield f"stacking the last {each.stack.count} frames of {each.port}, kept in state"


def _action_in_words(space: spaces.Space, rule: ActionRule) -> str:
    if not isinstance(space, spaces.Box):
        return "choosing the action from the scores"
    fitting = "rescaling" if rule.rescale else "clipping"
    if rule.squash:
        return f"squashing the action with tanh and {fitting} it to its bounds"
    return f"{fitting} the action to its bounds"
