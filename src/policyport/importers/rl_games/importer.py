"""Imports `nn/NAME.pth`. It acts as the library's deterministic player does."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat
from torch import nn

from policyport.contract import spaces
from policyport.contract.actions import ActionRule
from policyport.contract.errors import InputError
from policyport.contract.manifest import Source
from policyport.contract.record import Record
from policyport.importers.actor import Actor, Head, action_box, flat_policy, halves
from policyport.importers.checkpoint import Checkpoint, file_hashes
from policyport.importers.options import ImportOptions, env_spaces
from policyport.importers.rl_games.heads import MU, continuous_head, discrete_head
from policyport.importers.rl_games.network import NETWORK, Body, read_body, read_mlp
from policyport.importers.settings import RunSettings, activation_named, config_file, own_options
from policyport.importers.state_dict import StateDict
from policyport.models.blocks.layers import Normalizer
from policyport.models.step.policy import Policy

_EPSILON, _CLIP = 1e-5, 5.0
_STATISTICS = "running_mean_std"
# "amp" and "continuous_amp" are IsaacGymEnvs' names for the same actor with a discriminator beside it.
_NETWORKS = ("actor_critic", "soft_actor_critic", "amp")
_LOG_STD_MODELS = ("continuous_a2c_logstd", "continuous_amp")
_MODELS = ("discrete_a2c", "multi_discrete_a2c", "continuous_a2c", "continuous_a2c_tanh", "soft_actor_critic")
_TRAINING_ONLY = ("critic_mlp", "critic_cnn", "c_rnn", "c_layer_norm", "value", "_disc_mlp", "_disc_logits")
_ADVICE = "It has a CNN or a network of its own. Load it with rl_games and pass the live module to import_policy."


class RlGamesOptions(Record):
    """Each stands in for the configuration's setting of the same name."""

    network: str | None = None
    mu_activation: str | None = None
    before_mlp: bool | None = None
    clip_actions: bool | None = None


def recognises(checkpoint: Checkpoint) -> bool:
    saved = _saved(checkpoint.contents)
    return f"{NETWORK}." in "".join(_model(saved, "model")) or (
        "critic_target" in saved and "trunk.0.weight" in _model(saved, "actor")
    )


def _saved(contents: Any) -> Mapping[Any, Any]:
    """Training on several GPUs saves one entry for each, all with the same weights."""
    saved = contents.get(0, contents) if isinstance(contents, Mapping) else None
    return saved if isinstance(saved, Mapping) else {}


def _model(saved: Mapping[Any, Any], key: str) -> dict[str, Any]:
    """Without the prefix that torch.compile adds."""
    weights = saved.get(key)
    return {str(k).replace("_orig_mod.", ""): v for k, v in weights.items()} if isinstance(weights, Mapping) else {}


def load(checkpoint: Checkpoint, options: ImportOptions) -> Policy:
    saved, config = _saved(checkpoint.contents), _config(checkpoint.path, options.config)
    is_sac = not _model(saved, "model")
    # The statistics lie beside the model in early versions, and then the player prefers those.
    outer = {f"{_STATISTICS}.{key}": value for key, value in _model(saved, _STATISTICS).items()}
    weights = StateDict(_model(saved, "actor" if is_sac else "model") | outer, str(checkpoint.path), _ADVICE)
    weights.skip("value_mean_std", *(f"{NETWORK}.{name}" for name in _TRAINING_ONLY))
    if weights.has(f"{NETWORK}.actor_cnn"):
        raise InputError(f"{checkpoint.path} holds {NETWORK}.actor_cnn. {_ADVICE}")
    reader = _Reader(weights, RunSettings.read(config), options)
    actor = reader.soft_actor() if is_sac else reader.actor()
    weights.require_all_used()
    source = Source(
        name=checkpoint.name,
        library="rl_games",
        model=reader.model,
        files=file_hashes(checkpoint.path, *filter(None, [config])),
        settings=tuple(reader.run.notes),
        left_to_caller=tuple(reader.left_to_caller),
    )
    return flat_policy(actor, options, source, pixel_divisor=255.0)


def _config(path: Path, given: Path | None) -> Path | None:
    """Isaac Lab writes RUN/params/agent.yaml and IsaacGymEnvs RUN/config.yaml, with the weights in RUN/nn."""
    folder = path.absolute().parent
    runs = [folder, folder.parent] if folder.name.lower() == "nn" else [folder]
    return config_file(given, [each for run in runs for each in (run, run / "params")], ["agent", "config", path.stem])


class _Reader:
    def __init__(self, weights: StateDict, run: RunSettings, options: ImportOptions) -> None:
        self.weights, self.run, self.options, self.own = weights, run, options, own_options(RlGamesOptions, options)
        self.left_to_caller: list[str] = []
        self.params = next((key for key in ("train.params.", "params.") if run.get(key[:-1]) is not None), "")
        self.network = f"{self.params}network"
        run.require_known("network", self.own.network, f"{self.network}.name", _NETWORKS, "--network")
        models = (*_LOG_STD_MODELS, *_MODELS)
        self.model = run.require_known("model", options.algorithm, f"{self.params}model.name", models, "--algorithm")
        key = f"{self.network}.mlp.activation"
        self.activation = activation_named(
            run.activation(options.activation, key, usual_file="agent.yaml or config.yaml in its run")
        )

    def actor(self) -> Actor:
        weights, run = self.weights, self.run
        mlp = read_mlp(weights, f"{NETWORK}.actor_mlp", self.activation)
        run.require_sizes(f"{self.network}.mlp.units", mlp.widths[1:])
        head, features = (
            self._continuous() if weights.has(MU) else discrete_head(weights, self.options.given_spaces()[1])
        )
        before_mlp = run.choose("before_mlp", self.own.before_mlp, f"{self.network}.rnn.before_mlp", kind=bool)
        if before_mlp is None and run.get(f"{self.network}.rnn") is not None:
            before_mlp = False
        width = len(weights.take(f"{_STATISTICS}.running_mean", None)) if weights.has(_STATISTICS) else None
        return self._with_inputs(read_body(weights, mlp, features, width, before_mlp), head)

    def soft_actor(self) -> Actor:
        """Its player takes tanh of the mean, and clips that without rescaling."""
        mlp = read_mlp(self.weights, "trunk", self.activation)
        *trunk, last, _ = mlp.layers
        self.run.require_sizes(f"{self.network}.mlp.units", mlp.widths[1:-1])
        if not isinstance(last, nn.Linear):
            raise InputError(f"The actor of {self.weights.label} does not end in a linear layer. {_ADVICE}")
        mean = halves(last)[0]
        space = action_box(self.options.given_spaces()[1], mean.out_features, 1.0)
        head = Head(mean, space, ActionRule(activation="tanh", sampling="none"))
        return self._with_inputs(Body(mlp.widths[0], [], None, trunk), head)

    def _continuous(self) -> tuple[Head, int]:
        run, settings = self.run, f"{self.network}.space.continuous"
        mu = self.weights.linear(MU, None)
        activation = run.choose("mu_activation", self.own.mu_activation, f"{settings}.mu_activation", kind=str)
        if activation is None:
            activation = run.note("mu_activation", "None", "neither a configuration nor an option names one")
        rescales = run.choose("clip_actions", self.own.clip_actions, f"{self.params}config.clip_actions", kind=bool)
        space = self._action_space(mu.out_features, rescales is not False)
        samples = self.model in _LOG_STD_MODELS and run.get(f"{settings}.sigma_activation") in (None, "None")
        head = continuous_head(self.weights, mu, activation_named(activation), space, rescales is not False, samples)
        return head, mu.in_features

    def _action_space(self, size: int, rescales: bool) -> spaces.Box:
        """The checkpoint does not record the bounds that its player rescales to."""
        run, given = self.run, self.options.given_spaces()[1]
        if given is not None:
            return action_box(given, size)
        limit = run.choose("action bound", None, f"{self.params}env.clip_actions", kind=PositiveFloat)
        if limit is not None and (math.isfinite(limit) or not rescales):
            return action_box(None, size, limit)
        if run.get("task.env") is not None:  # IsaacGymEnvs' actions are within +-1, and its tasks clip them again.
            limit = run.choose("action bound", None, "task.env.clipActions", kind=PositiveFloat) or math.inf
            if rescales and limit < 1:
                self.left_to_caller.append(f"clipping the action to +-{limit:g}, as the task does")
            return action_box(None, size, 1.0 if rescales else limit)
        if rescales and (environment := self._registered_environment()) is not None:
            return action_box(env_spaces(run.note("action bounds", environment, str(run.label)))[1], size)
        if rescales:
            self.left_to_caller.append("rescaling the action from [-1, 1], if the bounds are other (or give --env)")
        return action_box(None, size, 1.0 if rescales else None)

    def _registered_environment(self) -> str | None:
        """Only an id that gymnasium already has: others can name a module to import."""
        import gymnasium

        names = (
            self.run.get(f"{self.params}config.{key}") for key in ("env_config.env_name", "env_config.name", "env_name")
        )
        return next((name for name in names if isinstance(name, str) and name in gymnasium.registry), None)

    def _with_inputs(self, body: Body, head: Head) -> Actor:
        keys = (f"{self.params}env.clip_observations", "task.env.clipObservations")
        limit = self.run.choose("clip_observations", None, *keys, kind=PositiveFloat)
        clip = [nn.Hardtanh(-limit, limit)] if limit is not None and math.isfinite(limit) else []
        return Actor(body.width, [*clip, *self._normalizer(body.width), *body.inputs], body.core, body.trunk, head)

    def _normalizer(self, width: int) -> list[nn.Module]:
        weights, run = self.weights, self.run
        if not weights.has(_STATISTICS):
            run.require_no_normalizer(weights.label, f"{self.params}config.normalize_input")
            return []
        # The library keeps float64 statistics, and rounds them to float32 before it uses them.
        mean, variance = (weights.take(f"{_STATISTICS}.running_{name}", width) for name in ("mean", "var"))
        if (variance < 0).any():
            raise InputError(f"{weights.label} holds a negative variance, so it is damaged. Copy it again.")
        weights.skip(f"{_STATISTICS}.count")
        run.note(
            "normalizer",
            f"(obs - mean) / sqrt(var + {_EPSILON}), within +-{_CLIP:g}",
            f"the checkpoint's {_STATISTICS}",
        )
        return [Normalizer.from_statistics(mean.numpy(), (variance + _EPSILON).sqrt().numpy(), _CLIP)]
