"""Saves agents with the installed rl_games, and records its deterministic player."""

import copy
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import yaml
from recording import ROWS, observations, record, record_case, roughen

VERSION = version("rl-games")
WIDTH, BOUND = 5, 2.0


def rnn(kind, **settings):
    return {"rnn": {"name": kind, "units": 3, "layers": 2, **settings}}


# The model's name, and what the case changes in the network.
CASES = {
    "1.6.5": {
        "mlp": ("continuous_a2c_logstd", {}),
        "lstm-joined": ("continuous_a2c_logstd", rnn("lstm", layer_norm=True, concat_input=True, concat_output=True)),
        "gru-first": ("continuous_a2c_logstd", rnn("gru", before_mlp=True, concat_output=True) | {"separate": True}),
        "d2rl": ("continuous_a2c_logstd", {"normalization": "layer_norm", "d2rl": True}),
        "multi-discrete": ("multi_discrete_a2c", {}),
        "sac": ("soft_actor_critic", {"name": "soft_actor_critic", "separate": True, "log_std_bounds": [-5, 2]}),
    },
    "1.6.1": {
        "lstm-first": ("continuous_a2c_logstd", rnn("lstm", before_mlp=True, layer_norm=True)),
        "tanh": ("continuous_a2c_logstd", {"mu_activation": "tanh", "fixed_sigma": False}),
        "discrete-gru": ("discrete_a2c", rnn("gru", layer_norm=True) | {"separate": True}),
    },
}[VERSION]


def configuration(model, changes):
    """In the form that Isaac Lab saves."""
    changes, default = dict(changes), {"name": "default"}
    continuous = {"mu_activation": changes.pop("mu_activation", "None"), "sigma_activation": "None"}
    continuous |= {"mu_init": default, "sigma_init": default, "fixed_sigma": changes.pop("fixed_sigma", True)}
    space = {model.removesuffix("_a2c"): None} if "discrete" in model else {"continuous": continuous}
    mlp = {"units": [6, 4, 7], "activation": "elu", "initializer": default, "d2rl": changes.pop("d2rl", False)}
    config = {"name": "run", "env_name": "rlgpu", "device": "cpu", "device_name": "cpu", "num_actors": ROWS}
    config |= {"normalize_input": True, "normalize_value": True, "normalize_advantage": True, "reward_shaper": {}}
    config |= {"gamma": 0.99, "tau": 0.95, "learning_rate": 1e-3, "lr_schedule": None, "e_clip": 0.2, "grad_norm": 1}
    config |= {"horizon_length": 4, "minibatch_size": 4 * ROWS, "mini_epochs": 1, "entropy_coef": 0, "critic_coef": 1}
    config |= {"clip_value": True, "player": {"device_name": "cpu"}, "torch_compile": False}
    algorithm = "a2c_discrete" if "discrete" in model else "a2c_continuous"
    if model == "soft_actor_critic":
        algorithm = "sac"
        config |= {
            "num_warmup_steps": 1,
            "critic_tau": 0.1,
            "batch_size": 4,
            "init_alpha": 1,
            "learnable_temperature": True,
        }
        config |= {
            "replay_buffer_size": 8,
            "actor_lr": 1e-3,
            "critic_lr": 1e-3,
            "alpha_lr": 1e-3,
            "num_steps_per_episode": 1,
        }
    network = {"name": "actor_critic", "space": space, "mlp": mlp} | changes
    parts = {"algo": {"name": algorithm}, "model": {"name": model}, "network": network, "config": config}
    return {"params": {"seed": 1, "env": {"clip_actions": BOUND}} | parts}


class Environment:
    def get_env_state(self):
        return None


def run(folder, model, changes, scratch):
    from rl_games.torch_runner import Runner

    if VERSION == "1.6.1":
        from gym import spaces
    else:
        from gymnasium import spaces

    actions = {
        "discrete_a2c": spaces.Discrete(3),
        "multi_discrete_a2c": spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]),
    }.get(model, spaces.Box(-BOUND, BOUND, (2,)))
    config = configuration(model, changes)
    for name in ("params", "nn"):
        (folder / name).mkdir(parents=True)
    (folder / "params/agent.yaml").write_text(yaml.safe_dump(config))

    def runner():
        made = Runner()
        made.load(copy.deepcopy(config))
        info = {"observation_space": spaces.Box(-np.inf, np.inf, (WIDTH,)), "action_space": actions, "agents": 1}
        made.params["config"] |= {"env_info": info, "vec_env": Environment(), "train_dir": scratch}
        return made

    training = runner()
    agent = training.algo_factory.create(training.algo_name, base_name="run", params=training.params)
    roughen(agent.model)
    agent.model.train().running_mean_std(torch.tensor(observations(0, 4096, WIDTH)))
    agent.save(str(folder / "nn/run"))
    player = runner().create_player()
    player.env = None
    player.restore(str(folder / "nn/run.pth"))
    player.has_batch_dimension, player.batch_size = True, ROWS
    player.reset()

    def act(obs, first):
        for state in player.states or ():
            state[:, first] = 0
        return player.get_action(torch.tensor(obs), True).numpy()

    record(folder, act, WIDTH)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, (model, changes) in CASES.items():
            record_case(Path(sys.argv[1]) / f"rl_games-{VERSION}-{name}", run, model, changes, scratch)
