"""One function for each way in which a Stable-Baselines3 policy lays out its actor.

Each follows the policy's `_predict`, takes the weights that this reads, and names those that it does not.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from policyport.contract import spaces
from policyport.contract.actions import ActionRule
from policyport.contract.errors import InputError
from policyport.importers.readers.limits import brief
from policyport.importers.sb3.features import build_features, sequence
from policyport.importers.sb3.hidden import Hidden
from policyport.importers.sb3.kinds import Layout
from policyport.importers.sb3.model import Model
from policyport.importers.sb3.observations import Observation
from policyport.importers.state_dict import linear_of
from policyport.models.blocks.layers import Reshape
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.chain import Chain, Constant, StateDependentLogStd
from policyport.models.step.encoder import Encoder

# Where the extractor that the actor reads is saved.
EXTRACTORS: dict[Layout, str] = {
    "actor_critic": "features_extractor",
    "squashed_gaussian": "actor.features_extractor",
    "deterministic": "actor.features_extractor",
    "q_values": "q_net.features_extractor",
    "quantiles": "quantile_net.features_extractor",
    "random_search": "features_extractor",
}
_LOG_STD_RANGE = (-20.0, 2.0)
_SDE_EPSILON = 1e-6


def build_network(model: Model, observations: Sequence[Observation]) -> Chain:
    extractor = EXTRACTORS[model.kind.layout]
    features, width = build_features(model, observations, extractor)
    hidden = Hidden(model, width)
    network = _ACTORS[model.kind.layout](model, features, hidden)
    network.history = {name: view for each in observations for name, view in each.views().items()}
    if model.own_trunk is None:
        hidden.require_recorded_sizes(reads_images=any(len(each.space.shape) == 3 for each in observations))
    if extractor != "features_extractor":
        model.weights.skip("features_extractor")  # Early off-policy classes also listed the actor's here.
    model.weights.require_all_used()
    return network


def _actor_critic(model: Model, features: Encoder, hidden: Hidden) -> Chain:
    """PPO, A2C and TRPO, and the recurrent and maskable PPO."""
    weights, space, masks = model.weights, model.action_space, model.kind.algorithm == "MaskablePPO"
    core = _lstm(model, hidden.width) if model.kind.algorithm == "RecurrentPPO" else None
    hidden.width = hidden.width if core is None else core.hidden_size
    critic = None
    if model.own_trunk is None:
        critic = _critic(model, hidden.read("mlp_extractor.shared_net"))
        hidden.read("mlp_extractor.policy_net")
    else:
        hidden.layers, hidden.width = [model.own_trunk], weights.take("action_net.weight", None, None).size(1)
        weights.skip("mlp_extractor")
    scores = hidden.output("action_net", _score_count(model, paired_bits=masks))
    log_std, rule = None, ActionRule(paired_bits=masks and isinstance(space, spaces.MultiBinary))
    if isinstance(space, spaces.Box):
        unscales = bool(model.arguments.get("squash_output", False))
        # Only the gSDE distribution applies the tanh that squash_output stands for.
        if weights.rank("log_std") == 2:
            log_std = _sde_log_std(model, "", hidden.width, space.size)
            rule = ActionRule(squash=unscales, rescale=unscales, sampling="distribution" if log_std else "none")
        else:
            log_std, rule = Constant(space.size), ActionRule(rescale=unscales)
            log_std.value.data.copy_(weights.take("log_std", space.size))
    weights.skip_copies("pi_features_extractor", "features_extractor")
    weights.skip("vf_features_extractor", "lstm_critic", "critic", "mlp_extractor.value_net", "value_net")
    return Chain(features, core, sequence(hidden.layers), scores, rule, log_std, critic=critic)


def _lstm(model: Model, inputs: int) -> Recurrent:
    arguments = model.arguments.get("lstm_kwargs", {})
    unknown = {name: value for name, value in arguments.items() if value and name not in ("bias", "dropout")}
    core = model.weights.recurrent("lstm", "lstm_actor", inputs, bool(arguments.get("bias", True)))
    if unknown or core.layers != model.arguments.get("n_lstm_layers", 1):
        raise InputError(
            f"{model.weights.label} holds an LSTM of {core.layers} layers, which does not fit n_lstm_layers or has "
            f"unsupported lstm_kwargs ({brief(unknown)}). Check that the files are all from one run."
        )
    return core


def _critic(model: Model, shared: Hidden) -> nn.Module | None:
    """For `--outputs value`, if the critic reads what the actor's hidden layers read."""
    arguments, has_lstm = model.arguments, model.kind.algorithm == "RecurrentPPO"
    own_features = not arguments.get("share_features_extractor", True) and model.weights.has("vf_features_extractor")
    if own_features or (has_lstm and not arguments.get("shared_lstm")):
        return None
    hidden = Hidden(model, shared.width).read("mlp_extractor.value_net")
    return nn.Sequential(*shared.layers, *hidden.layers, hidden.output("value_net", 1), Reshape([]))


def _squashed_gaussian(model: Model, features: Encoder, hidden: Hidden) -> Chain:
    """SAC, TQC and CrossQ."""
    weights, size = model.weights, _box(model).size
    renormalizes = model.kind.algorithm == "CrossQ" and model.arguments.get("batch_norm", True)
    (hidden.read_renormalized if renormalizes else hidden.read)("actor.latent_pi")
    scores: nn.Module
    log_std: nn.Module | None
    if "actor.log_std" in weights:
        clip = float(model.arguments.get("clip_mean", 2.0))
        scores = hidden.output("actor.mu.0" if clip > 0 else "actor.mu", size)
        scores = nn.Sequential(scores, nn.Hardtanh(-clip, clip)) if clip > 0 else scores
        log_std = _sde_log_std(model, "actor.", hidden.width, size)
    else:
        scores = hidden.output("actor.mu", size)
        log_std = nn.Sequential(hidden.output("actor.log_std", size), nn.Hardtanh(*_LOG_STD_RANGE))
    weights.skip("critic", "critic_target")
    rule = ActionRule(squash=True, rescale=True, sampling="distribution" if log_std else "none")
    return Chain(features, None, sequence(hidden.layers), scores, rule, log_std)


def _sde_log_std(model: Model, owner: str, width: int, size: int) -> nn.Module | None:
    """None where the noise has a network of its own (`sde_net_arch`, before 1.3), which greedy acting never reads."""
    weights = model.weights
    if model.arguments.get("sde_net_arch") is not None and model.version < (1, 3):
        weights.skip(f"{owner}sde_features_extractor", f"{owner}log_std")
        return None
    log_std = weights.take(f"{owner}log_std", width, size if model.arguments.get("full_std", True) else 1)
    std = log_std.exp()
    if model.arguments.get("use_expln"):
        std = torch.where(log_std > 0, (log_std.clamp(min=0) + _SDE_EPSILON).log1p() + 1, std)
    return StateDependentLogStd(linear_of(std.square().expand(width, size).T, torch.full([size], _SDE_EPSILON)))


def _deterministic(model: Model, features: Encoder, hidden: Hidden) -> Chain:
    """TD3 and DDPG."""
    scores = hidden.read_to_output("actor.mu", _box(model).size)
    model.weights.skip("actor_target", "critic", "critic_target")
    rule = ActionRule(squash=True, rescale=True, sampling="none")
    return Chain(features, None, sequence(hidden.layers), scores, rule)


def _q_values(model: Model, features: Encoder, hidden: Hidden) -> Chain:
    scores = hidden.read_to_output("q_net.q_net", _discrete(model).n)
    model.weights.skip("q_net_target")
    return Chain(features, None, sequence(hidden.layers), scores, _epsilon_greedy(model), heads={"q": scores})


def _quantiles(model: Model, features: Encoder, hidden: Hidden) -> Chain:
    shape = model.arguments.get("n_quantiles", 200), _discrete(model).n
    quantiles = hidden.read_to_output("quantile_net.quantile_net", shape[0] * shape[1])

    def averaged(weight: Tensor) -> Tensor:
        return weight.detach().double().unflatten(0, shape).mean(0).float()

    # The mean over quantiles is linear, so it is taken once here and not at every step.
    scores = linear_of(averaged(quantiles.weight), averaged(quantiles.bias))
    heads: dict[str, nn.Module] = {"q": scores, "quantiles": nn.Sequential(quantiles, Reshape(shape))}
    model.weights.skip("quantile_net_target")
    return Chain(features, None, sequence(hidden.layers), scores, _epsilon_greedy(model), heads=heads)


def _epsilon_greedy(model: Model) -> ActionRule:
    if model.exploration_rate is None:
        return ActionRule(sampling="none")
    return ActionRule(sampling="epsilon_greedy", epsilon=model.exploration_rate)


def _random_search(model: Model, features: Encoder, hidden: Hidden) -> Chain:
    """ARS. Before 1.7 its linear policy was a bare Linear, and its MLP ended in tanh whatever squash_output said."""
    count, is_mlp = _score_count(model), bool(model.kind.hidden_sizes)
    bare = "action_net.weight" in model.weights
    scores = hidden.output("action_net", count) if bare else hidden.read_to_output("action_net", count)
    continuous = isinstance(model.action_space, spaces.Box)
    unscales = continuous and bool(model.arguments.get("squash_output", is_mlp))
    squashes = unscales or (continuous and is_mlp and model.version < (1, 7))
    rule = ActionRule(squash=squashes, rescale=unscales, sampling="none")
    return Chain(features, None, sequence(hidden.layers), scores, rule)


def _score_count(model: Model, paired_bits: bool = False) -> int:
    space = model.action_space
    if isinstance(space, spaces.Box):
        return space.size
    if not isinstance(space, spaces.Countable):
        raise _wrong_actions(model)
    choices = spaces.categories(space)[0]
    return len(choices) if isinstance(space, spaces.MultiBinary) and not paired_bits else sum(choices)


def _box(model: Model) -> spaces.Box:
    if not isinstance(model.action_space, spaces.Box):
        raise _wrong_actions(model)
    return model.action_space


def _discrete(model: Model) -> spaces.Discrete:
    if not isinstance(model.action_space, spaces.Discrete):
        raise _wrong_actions(model)
    return model.action_space


def _wrong_actions(model: Model) -> InputError:
    return InputError(
        f"{model.source.name} has actions of {spaces.describe_space(model.action_space)}, which "
        f"{model.kind.algorithm} does not take. Check that the file is as training saved it."
    )


_ACTORS: dict[Layout, Callable[[Model, Encoder, Hidden], Chain]] = {
    "actor_critic": _actor_critic,
    "squashed_gaussian": _squashed_gaussian,
    "deterministic": _deterministic,
    "q_values": _q_values,
    "quantiles": _quantiles,
    "random_search": _random_search,
}
