"""Saves algorithms with the installed RLlib, and records what it does with raw observations when not exploring."""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
import ray
from gymnasium import spaces
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.agent.state_buffer import StateBufferConnector
from ray.rllib.models import ModelCatalog
from ray.rllib.utils.spaces.space_utils import unsquash_action
from recording import ROWS, STEPS, observations, record, record_case, roughen

# No cluster may start, and Ray would find its own address by opening a socket to a public one.
ray.init, ray.put = None, lambda value: value
ray.util.get_node_ip_address = lambda *_: "127.0.0.1"
# Its state is the pickled code of a function, with its path.
StateBufferConnector.to_state = lambda self: ("StateBufferConnector", None)

VERSION = ".".join(ray.__version__.split(".")[:2])
WIDTH = 5
BOX = spaces.Box(np.float32([-2, 0]), np.float32([2, 0.5]))
SMALL = {"fcnet_hiddens": [6, 4]}
LSTM = SMALL | {"use_lstm": True, "lstm_cell_size": 3, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
REWARDS = np.random.default_rng(0).standard_normal((STEPS, ROWS)).astype(np.float32)


class Environment(gymnasium.Env):
    def __init__(self, config):
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (WIDTH,)), config["actions"]
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        return observations(self.steps, 1, WIDTH)[0], {}

    def step(self, action):
        self.steps += 1
        return observations(self.steps, 1, WIDTH)[0], 0.0, self.steps % 9 == 0, False, {}


def policy_cases():
    """The algorithm, its action space and its settings."""
    filtered = {"observation_filter": "MeanStdFilter"}
    yield "ppo", PPOConfig, BOX, filtered | {"model": SMALL | {"free_log_std": True}}
    yield "lstm", PPOConfig, BOX, {"model": LSTM}
    if VERSION != "2.5":
        return
    from ray.rllib.algorithms.ddpg import DDPGConfig
    from ray.rllib.algorithms.sac import RNNSACConfig
    from ray.rllib.examples.models.rnn_model import TorchRNNModel

    home = import_module("ray.rllib.algorithms.sac.rnnsac_torch_policy")  # So that this class is pickled by name too.
    home.RNNSACTorchPolicy.__module__, home.RNNSACTorchPolicy.__qualname__ = home.__name__, "RNNSACTorchPolicy"
    ModelCatalog.register_custom_model("rnn", TorchRNNModel)
    swish = {"model": SMALL | {"fcnet_activation": "swish"}, "enable_connectors": False}
    yield "multi-discrete", PPOConfig, spaces.MultiDiscrete([3, 2]), filtered | swish
    yield "unnormalised", PPOConfig, BOX, {"model": SMALL, "normalize_actions": False, "clip_actions": True}
    yield "dqn", DQNConfig, spaces.Discrete(3), {"model": SMALL, "hiddens": [5]}
    yield "c51", DQNConfig, spaces.Discrete(3), {"model": SMALL, "hiddens": [5], "num_atoms": 4}
    yield "sac", SACConfig, BOX, {"policy_model_config": SMALL, "q_model_config": SMALL}
    yield "ddpg", DDPGConfig, BOX, {"actor_hiddens": [6, 4], "critic_hiddens": [3]}
    recurrent = {"policy_model_config": LSTM, "q_model_config": LSTM, "model": {"max_seq_len": 4}}
    yield "recurrent-sac", RNNSACConfig, spaces.Discrete(3), recurrent
    custom = {"custom_model": "rnn", "custom_model_config": {"fc_size": 4, "lstm_state_size": 3}}
    yield "fc-lstm", PPOConfig, spaces.Discrete(3), {"model": custom}


def configured(kind, actions):
    config = kind().environment(Environment, env_config={"actions": actions}).framework("torch").debugging(seed=0)
    return config.rollouts(num_rollout_workers=0) if VERSION == "2.5" else config.env_runners(num_env_runners=0)


def run_policy(folder, kind, actions, settings):
    config = configured(kind, actions)
    if VERSION != "2.5":
        config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    algorithm = config.update_from_dict(settings | {"train_batch_size": 128}).build()
    worker = algorithm.workers.local_worker() if VERSION == "2.5" else algorithm.env_runner
    if "observation_filter" in settings:
        worker.sample()
    policy = algorithm.get_policy()
    roughen(policy.model)
    (algorithm.save_checkpoint if VERSION == "2.5" else policy.export_checkpoint)(str(folder))
    memory, rewards = [None] * ROWS, iter(REWARDS)

    def act_once(row, obs, first, reward):
        if first:
            memory[row], reward = (policy.get_initial_state(), np.zeros_like(actions.sample())), 0.0
        state, previous = memory[row]
        if VERSION == "2.5":  # Its sampler runs the filter's connector, and its compute_single_action does not.
            for connector in getattr(policy.agent_connectors, "connectors", ()):
                obs = connector.filter(obs, update=False) if hasattr(connector, "filter") else obs
        if not state:
            return algorithm.compute_single_action(obs, explore=False, clip_action=config.clip_actions)
        raw, state, _ = algorithm.compute_single_action(
            obs, state, prev_action=previous, prev_reward=np.float32(reward), explore=False, unsquash_action=False
        )
        memory[row] = state, raw
        return unsquash_action(raw, actions)

    def act(obs, first):
        return [act_once(*each) for each in zip(range(ROWS), obs, first, next(rewards), strict=True)]

    record(folder, act, WIDTH, **({"reward": REWARDS} if "lstm_use_prev_reward" in str(settings) else {}))


def module_cases():
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    whole = partial(DefaultModelConfig, **SMALL)
    yield "module-ppo", PPOConfig, BOX, whole(head_fcnet_hiddens=[3], free_log_std=True), True
    yield "module-discrete", PPOConfig, spaces.Discrete(3), whole(vf_share_layers=False), False
    yield "module-lstm", PPOConfig, BOX, whole(use_lstm=True, lstm_cell_size=3), False
    yield "module-dqn", DQNConfig, spaces.Discrete(3), whole(head_fcnet_hiddens=[5]), False
    # Given a dict, or nothing, the checkpoint names no activation.
    yield "module-defaults", PPOConfig, BOX, SMALL | {"head_fcnet_hiddens": [3]}, False


def make_filter(*_):
    return import_module("ray.rllib.connectors.env_to_module").MeanStdFilter()


def run_module(folder, kind, actions, model, filtered):
    """The environment runner's own connectors and module, one episode for each row."""
    from ray.rllib.connectors.env_to_module import MeanStdFilter
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    config = configured(kind, actions).rl_module(model_config=model)
    if filtered:
        config.env_runners(env_to_module_connector=make_filter)
    algorithm = config.build_algo()
    runner = algorithm.env_runner
    runner.sample(num_timesteps=64)
    roughen(algorithm.learner_group._learner.module["default_policy"])
    runner.module.set_state(algorithm.learner_group._learner.module["default_policy"].get_state(inference_only=True))
    for connector in runner._env_to_module:
        if isinstance(connector, MeanStdFilter):
            connector.set_state(connector.merge_states([connector.get_state()]))
            connector._update_stats = False
    algorithm.save_to_path(folder.resolve())
    episodes, pending = [None] * ROWS, [None] * ROWS

    def act_once(row, obs, first):
        if first:
            episodes[row] = SingleAgentEpisode(
                observation_space=runner.env.single_observation_space, action_space=actions
            )
            episodes[row].add_env_reset(obs)
        else:
            action, extras = pending[row]
            episodes[row].add_env_step(obs, action, 0.0, extra_model_outputs=extras)
        context = {"rl_module": runner.module, "episodes": [episodes[row]], "explore": False, "shared_data": {}}
        made = runner._module_to_env(batch=runner.module.forward_inference(runner._env_to_module(**context)), **context)
        pending[row] = made["actions"][0], {key: made[key][0] for key in made if key == "state_out"}
        return made.get("actions_for_env", made["actions"])[0]

    record(folder, lambda obs, first: [act_once(*each) for each in zip(range(ROWS), obs, first, strict=True)], WIDTH)


def main():
    cases = [(run_policy, *case) for case in policy_cases()]
    cases += [] if VERSION == "2.5" else [(run_module, *case) for case in module_cases()]
    for run, name, *case in cases:
        record_case(Path(sys.argv[1]) / f"rllib-{VERSION}-{name}", run, *case)
    # What holds local paths, or only more copies of the whole configuration, is not kept.
    copies = (
        f"{part}/class_and_ctor_args.pkl" for part in (".", "env_runner", "learner_group", "learner_group/learner")
    )
    for pattern in ("**/*.json", *copies):
        for file in list(Path(sys.argv[1]).glob(f"rllib-{VERSION}-*/{pattern}")):
            file.unlink()


if __name__ == "__main__":
    # Ray pickles the code of whatever a script defines, with its path. Of a module's, it pickles only the name.
    import_module("record_rllib").main()
