"""Saves checkpoints with the installed rsl_rl, and records its runner's inference policy."""

import copy
import sys
from importlib.metadata import version
from pathlib import Path

import torch
import yaml
from recording import ROWS, observations, record, record_case, roughen
from tensordict import TensorDict

MAJOR, MINOR = map(int, version("rsl-rl-lib").split(".")[:2])
WIDTH, ACTIONS = 5, 2
LSTM, GRU = ({"rnn_type": kind, "rnn_hidden_dim": 4, "rnn_num_layers": 2} for kind in ("lstm", "gru"))


def distribution(kind, **settings):
    return {"distribution_cfg": {"class_name": f"{kind}Distribution", **settings}}


RESIDUAL = {"network_cfg": {"class_name": "ResidualMLP", "hidden_dim": 4, "num_blocks": 2, "expansion": 2}}
CASES = {
    2: {"mlp": {"activation": "lrelu"}, "gru": GRU | {"noise_std_type": "log"}, "student": {}},
    3: {"lstm": LSTM | {"activation": "crelu"}, "state-std": {"state_dependent_std": True}, "student": GRU},
    4: {"gru": GRU | {"activation": "swish"}, "state-std": {"state_dependent_std": True}, "student": {}},
    5: {"lstm": LSTM | distribution("Gaussian", std_type="log"), "state-std": distribution("HeteroscedasticGaussian")},
    6: {
        "mlp": {"activation": "gelu"},
        "beta": distribution("Beta", action_range=[-2.0, 3.0]),
        "squashed": RESIDUAL | distribution("SquashedGaussian", action_range=[[-1.0, 0.0], [2.0, 0.5]]),
    },
}[MAJOR]


def wrapped(obs):
    groups = {"policy": torch.tensor(obs), "critic": torch.ones(len(obs), 3), "teacher": torch.ones(len(obs), 3)}
    return TensorDict(groups, len(obs))


class Environment:
    num_envs, num_actions, max_episode_length, device, cfg = ROWS, ACTIONS, 10, "cpu", None
    episode_length_buf = torch.zeros(ROWS)

    def get_observations(self):
        obs = wrapped(observations(0, ROWS, WIDTH))
        return obs if MAJOR > 2 else (obs["policy"], {"observations": dict(obs)})


def configuration(settings, distils):
    own, other = ("student", "teacher") if distils else ("actor", "critic")
    algorithm = {"class_name": "Distillation"} if distils else {"class_name": "PPO", "num_mini_batches": 1}
    groups = {"policy" if MAJOR < 4 else own: ["policy"], other: [other]}
    config = {"num_steps_per_env": 16, "save_interval": 9, "algorithm": algorithm, "obs_groups": groups}
    settings = {"activation": "elu"} | settings
    if MAJOR < 4:
        kind = ("StudentTeacher" if distils else "ActorCritic") + "Recurrent" * ("rnn_type" in settings)
        policy = {"class_name": kind, f"{own}_hidden_dims": [6, 4], f"{other}_hidden_dims": [2]} | settings
        if MAJOR == 2:
            return config | {"policy": policy, "empirical_normalization": True}
        return config | {"policy": policy | {f"{own}_obs_normalization": True}}
    model = {"class_name": "RNNModel" if "rnn_type" in settings else "MLPModel", "hidden_dims": [6, 4]}
    noise = {"stochastic": True} if MAJOR == 4 else distribution("Gaussian")
    critic = {"class_name": "MLPModel", "hidden_dims": [2]}
    return config | {own: model | {"obs_normalization": True} | noise | settings, other: critic}


def run(folder, settings, distils):
    from rsl_rl import runners

    config = configuration(settings, distils)
    (folder / "params").mkdir(parents=True)
    (folder / "params/agent.yaml").write_text(yaml.safe_dump(config))
    kind = runners.DistillationRunner if distils and MAJOR > 2 else runners.OnPolicyRunner
    runner = kind(Environment(), copy.deepcopy(config))
    model = runner.alg.policy if MAJOR < 4 else runner.alg.get_policy()
    roughen(model)
    seen = observations(0, 64, WIDTH)
    if MAJOR == 2:
        runner.logger_type = "tensorboard"  # Only `learn` sets it, and `save` reads it.
        runner.obs_normalizer(torch.tensor(seen))
    else:
        model.update_normalization(wrapped(seen))
    if MAJOR > 3:
        runner.logger.writer = None
        model(wrapped(seen))  # For the statistics of batch norms.
    runner.save(str(folder / "model_1.pt"))
    policy = runner.get_inference_policy()
    model.reset()

    def act(obs, first):
        with torch.inference_mode():
            model.reset(torch.tensor(first).long())
            return policy(wrapped(obs) if MAJOR > 2 else torch.tensor(obs)).numpy()

    record(folder, act, WIDTH)


if __name__ == "__main__":
    for name, settings in CASES.items():
        record_case(Path(sys.argv[1]) / f"rsl_rl-{MAJOR}.{MINOR}-{name}", run, settings, name == "student")
