"""The policy classes of Stable-Baselines3 and sb3-contrib, and the arguments that they take."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import nn

from policyport.contract.errors import InputError
from policyport.importers.readers.inert import Global, Inert, name_of
from policyport.importers.readers.limits import brief
from policyport.models.blocks.layers import ACTIVATIONS

LIVE_ROUTE = (
    "A file does not carry code that policyport would run, so load the model where its classes can be imported "
    "and pass the live object: policyport.import_policy(model)."
)

Layout = Literal["actor_critic", "squashed_gaussian", "deterministic", "q_values", "quantiles", "random_search"]


class PolicyKind(NamedTuple):
    layout: Layout
    algorithm: str
    # The defaults of `activation_fn` and of the actor's hidden sizes. Neither has changed in any release.
    activation: type[nn.Module]
    hidden_sizes: tuple[int, ...]


_ACTOR_CRITIC = PolicyKind("actor_critic", "PPO", nn.Tanh, (64, 64))
_SAC = PolicyKind("squashed_gaussian", "SAC", nn.ReLU, (256, 256))

# By module. Its classes differ only in their default features extractor.
_KINDS = {
    "stable_baselines3.common.policies": _ACTOR_CRITIC,
    "stable_baselines3.ppo.policies": _ACTOR_CRITIC,  # Before 0.7.
    "sb3_contrib.common.recurrent.policies": _ACTOR_CRITIC._replace(algorithm="RecurrentPPO"),
    "sb3_contrib.common.maskable.policies": _ACTOR_CRITIC._replace(algorithm="MaskablePPO"),
    "stable_baselines3.sac.policies": _SAC,
    "sb3_contrib.tqc.policies": _SAC._replace(algorithm="TQC"),
    "sb3_contrib.crossq.policies": _SAC._replace(algorithm="CrossQ"),
    "stable_baselines3.td3.policies": PolicyKind("deterministic", "TD3", nn.ReLU, (400, 300)),
    "stable_baselines3.dqn.policies": PolicyKind("q_values", "DQN", nn.ReLU, (64, 64)),
    "sb3_contrib.qrdqn.policies": PolicyKind("quantiles", "QR-DQN", nn.ReLU, (64, 64)),
    "sb3_contrib.ars.policies": PolicyKind("random_search", "ARS", nn.ReLU, (64, 64)),
}

# The arguments that bear on acting, with the types that they must have.
ARGUMENT_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("normalize_images", "squash_output", "use_expln", "with_bias"), (bool, int)),
    **dict.fromkeys(("batch_norm", "shared_lstm", "share_features_extractor"), (bool, int)),
    **dict.fromkeys(("clip_mean", "batch_norm_eps"), (float, int)),
    **dict.fromkeys(("n_quantiles", "n_lstm_layers"), (int,)),
    "lstm_kwargs": (dict,),
    "net_arch": (list, tuple, dict),
}
# The weights show these, or they only matter to training.
_OTHER_ARGUMENTS = {
    *("activation_fn", "features_extractor_class", "features_extractor_kwargs", "use_sde", "full_std", "sde_net_arch"),
    *("lstm_hidden_size", "enable_critic_lstm", "n_critics", "log_std_init", "ortho_init", "device"),
    *("optimizer_class", "optimizer_kwargs", "batch_norm_momentum", "renorm_warmup_steps"),
}

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (*ACTIVATIONS.values(), nn.CELU, nn.Hardswish, nn.Hardtanh, nn.PReLU, nn.ReLU6, nn.Softsign)
}
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")


def kind_of(policy_class: Any) -> PolicyKind | None:
    if not isinstance(policy_class, Global) or not policy_class.name.endswith("Policy"):
        return None
    kind = None if policy_class.name == "BasePolicy" else _KINDS.get(policy_class.module)
    return kind._replace(hidden_sizes=()) if kind and policy_class.name == "ARSLinearPolicy" else kind


def algorithm_of(kind: PolicyKind, attributes: Mapping[str, Any]) -> str:
    """Several algorithms share a policy class. Their own attributes tell them apart."""
    name = kind.algorithm
    if name == "PPO" and "clip_range" not in attributes:
        name = "TRPO" if "cg_damping" in attributes else "A2C"
    if name == "TD3" and attributes.get("policy_delay") == 1 and attributes.get("target_noise_clip") == 0:
        name = "DDPG"
    return name


def check_arguments(arguments: Mapping[str, Any], label: str) -> None:
    for name, value in arguments.items():
        if name not in ARGUMENT_TYPES and name not in _OTHER_ARGUMENTS:
            raise InputError(
                f"{label} gives its policy the argument {brief(name)}, which policyport does not know and which may "
                f"change its actions. {LIVE_ROUTE}"
            )
        if not isinstance(value, ARGUMENT_TYPES.get(name, object)):
            raise InputError(f"{label} gives its policy {name}={brief(value)}, which cannot be read. {LIVE_ROUTE}")


def has_own_extractor(extractor_class: Any) -> bool:
    library = isinstance(extractor_class, Global) and extractor_class.module.startswith("stable_baselines3.")
    return not library or extractor_class.name not in _EXTRACTORS


def activation_of(recorded: Any) -> Callable[[], nn.Module] | None:
    """One of torch's activation classes, or a `functools.partial` of one. None for anything else."""
    match recorded:
        case Global(module, name) if module.startswith("torch.nn.modules."):
            return _ACTIVATIONS.get(name)
        case Inert(Global("functools", "partial"), state=(Global() as inner, tuple(args), dict(keywords), _)):
            kind = activation_of(inner)
            plain = all(isinstance(value, int | float | str) for value in (*args, *keywords.values()))
            # PReLU's argument is a size, which only the weights may set.
            return partial(kind, *args, **keywords) if kind and plain and kind is not nn.PReLU else None
    return None


def describe_class(recorded: Any) -> str:
    return repr(recorded) if isinstance(recorded, Global) else name_of(recorded)
