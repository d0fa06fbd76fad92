"""What a live environment's wrappers do to observations and actions."""

from typing import Any, NamedTuple

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.importers.live.own_code import running
from policyport.importers.options import ImportOptions, env_spaces
from policyport.importers.sb3.model import Wrappers
from policyport.importers.sb3.normalizer import Normalization, is_a, moments_of, normalization_of

_CHANGING = ("ObservationWrapper", "ActionWrapper", "VectorObservationWrapper", "VectorActionWrapper")
_UNDERSTOOD = ("VecFrameStack", "VecTransposeImage", "ClipAction")
# These leave observations and actions alone. VecNormalize is among them when it normalises only rewards.
_PASSIVE = (
    *("Monitor", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"),
    *("NormalizeReward", "ActionMasker", "VecMonitor", "VecCheckNan", "VecVideoRecorder", "VecNormalize"),
)
_ADVICE = "Pass normalizer='none' and apply the wrappers yourself."


class Surroundings(NamedTuple):
    normalization: Normalization | None
    # Where the normaliser was found.
    origin: str
    wrappers: Wrappers


def surroundings_of(env: Any, options: ImportOptions) -> Surroundings:
    """A normaliser among the wrappers moves into the step. The others that may change anything are named."""
    layers = _layers(env)
    normalizers = [layer for layer in layers if _normalizes(layer)]
    absorbed: list[Any] = []
    if options.normalizer is not None:
        given = options.normalizer
        normalization, origin = None if given is False else _normalization(given), "option"
        absorbed = [] if normalization is None else normalizers
    elif normalizers:
        outside = layers[: layers.index(normalizers[-1])]
        absorbed = [layer for layer in outside if _changes(layer, "observation") and not _is_understood(layer)]
        normalization, origin = _clipped(_normalization(normalizers[-1]), absorbed), "the environment"
        absorbed.append(normalizers[-1])
    else:
        normalization, origin = None, "no environment was given" if env is None else "the environment has none"
    names = [type(layer).__name__ for layer in layers[::-1] if layer not in absorbed and _may_matter(layer)]
    stack = next((_frame_count(layer) for layer in layers if is_a(layer, "VecFrameStack")), None)
    unseen = env is None and options.normalizer is None
    return Surroundings(normalization, origin, Wrappers("the environment", tuple(names), stack, unseen))


def unwrapped_spaces(env: Any) -> tuple[spaces.Space, spaces.Space]:
    """NormalizeObservation hides the observations' type, and ClipAction the actions' bounds."""
    observations, actions = env_spaces(env)
    for layer in _layers(env):
        if is_a(layer, "NormalizeObservation"):
            observations = env_spaces(_inner(layer))[0]
    outermost = next((layer for layer in _layers(env) if _changes(layer, "action")), None)
    return observations, env_spaces(_inner(outermost))[1] if is_a(outermost, "ClipAction") else actions


def _inner(layer: Any) -> Any:
    """From `vars`, because wrappers forward unknown attributes. Of a vector's environments, the first."""
    own = getattr(layer, "__dict__", {})
    return own.get("venv", own.get("env", next(iter(own.get("envs", ())), None)))


def _layers(env: Any) -> list[Any]:
    """Outermost first."""
    layers: list[Any] = []
    while env is not None and env not in layers:
        layers.append(env)
        env = _inner(env)
    return layers


def _normalizes(layer: Any) -> bool:
    return is_a(layer, "NormalizeObservation") or (is_a(layer, "VecNormalize") and bool(layer.norm_obs))


def _is_understood(layer: Any) -> bool:
    return type(layer).__name__ in _UNDERSTOOD


def _is_wrapper(layer: Any) -> bool:
    return _inner(layer) is not None and "envs" not in vars(layer)


def _may_matter(layer: Any) -> bool:
    """Spaces do not tell: a wrapper can skip frames, or change the space of the environment inside it."""
    passive = type(layer).__name__ in _PASSIVE or is_a(layer, "RewardWrapper")
    return _normalizes(layer) or (_is_wrapper(layer) and not passive and not _is_understood(layer))


def _changes(layer: Any, side: str) -> bool:
    if _normalizes(layer):
        return side == "observation"
    if any(is_a(layer, kind) for kind in _CHANGING if side.title() in kind):
        return True
    name = f"{side}_space"
    return _is_wrapper(layer) and getattr(layer, name, None) != getattr(_inner(layer), name, None)


def _frame_count(layer: Any) -> int:
    return int(vars(layer).get("n_stack") or layer.stacked_obs.n_stack)


def _normalization(source: Any) -> Normalization:
    if not is_a(source, "NormalizeObservation"):
        return normalization_of(source)
    label = "the live NormalizeObservation"
    return Normalization(label, {"obs": moments_of(source.obs_rms, source.epsilon, None, label)}, None, {})


def _clipped(normalization: Normalization, later: list[Any]) -> Normalization:
    """Scripts clip with a TransformObservation after the normaliser. Anything else there would run out of order."""
    for layer in later:
        refusal = f"{type(layer).__name__} changes observations after {normalization.label}."
        if not is_a(layer, "TransformObservation") or "obs" not in normalization.moments:
            raise InputError(f"{refusal} {_ADVICE}")
        shape = normalization.moments["obs"].mean.shape
        values = [np.full(shape, sign * size) for sign in (1, -1) for size in np.geomspace(1e9, 1e-3, 25)]
        with running(type(layer).__name__, _ADVICE):
            results = [layer.func(value) for value in values]
            clip = float(np.max(results[0]))
            clips = all(np.allclose(y, x.clip(-clip, clip)) for x, y in zip(values, results, strict=True))
        if not clips:
            raise InputError(f"{refusal} Only a clip can follow it into the step. {_ADVICE}")
        normalization = normalization._replace(clip=min(clip, normalization.clip or clip))
    return normalization
