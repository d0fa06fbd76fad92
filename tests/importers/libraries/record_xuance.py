"""Saves agents with the installed XuanCe, from its own presets, and records their actions in test mode."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import yaml
from gymnasium import spaces
from recording import ROWS, observations, record, record_case, roughen

# XuanCe imports these for logging and for environments that are not used here.
sys.modules |= {
    name: MagicMock()
    for name in ("wandb", "torchvision", "torchvision.models", "cv2", "pygame", "pyglet", "pyglet.resource")
}

WIDTH = 5
CHOICE, BOX = spaces.Discrete(3), spaces.Box(-2, 2, (2,))
HYBRID = spaces.Tuple([spaces.Discrete(3), spaces.Tuple([spaces.Box(-high, 2, (1,)) for high in (0, 1, 5)])])
CART, PENDULUM = "classic_control/CartPole-v1.yaml", "classic_control/Pendulum-v1.yaml"
NORMALISED = {"use_obsnorm": True, "obsnorm_range": 3}
CASES = {
    "dqn": (f"dqn/{CART}", CHOICE, NORMALISED),
    "dueling": (f"dueldqn/{CART}", CHOICE, {"normalize": "LayerNorm", "activation": "tanh"}),
    "noisy": (f"noisydqn/{CART}", CHOICE, {}),
    "c51": (f"c51/{CART}", CHOICE, {"atom_num": 4, "v_min": -1, "v_max": 9}),
    "qr": (f"qrdqn/{CART}", CHOICE, {"quantile_num": 4}),
    "drqn": (f"drqn/{CART}", CHOICE, NORMALISED | {"recurrent_layer_N": 2}),
    "ddpg": (f"ddpg/{PENDULUM}", BOX, NORMALISED),
    "td3": (f"td3/{PENDULUM}", BOX, {}),
    **{kind: (f"{kind}/Platform.yaml", HYBRID, {}) for kind in ("pdqn", "mpdqn")},
    # In this release, its own learner cannot be built. A learner only saves the weights here.
    "spdqn": ("spdqn/Platform.yaml", HYBRID, {"learner": "PDQN_Learner"}),
}


def agent_for(preset, actions, changes, scratch):
    import xuance
    from xuance.torch.agents import REGISTRY_Agents

    presets = Path(xuance.__file__).parent / "configs"
    config = yaml.safe_load((presets / "basic.yaml").read_text()) | yaml.safe_load((presets / preset).read_text())
    config |= {key: [6, 4] if isinstance(config[key], list) else 3 for key in config if key.endswith("hidden_size")}
    config |= {"device": "cpu", "parallels": ROWS, "buffer_size": 30, "batch_size": 3} | changes
    observed = spaces.Box(-np.inf, np.inf, (WIDTH,))
    env = SimpleNamespace(num_envs=ROWS, max_episode_steps=9, reset=list, action_space=actions)
    env.observation_space = SimpleNamespace(spaces=[observed], shape=(WIDTH,)) if actions is HYBRID else observed
    agent = REGISTRY_Agents[config["agent"]](Namespace(**config | {"log_dir": scratch}), env)
    # A preset is XuanCe's text, so only what decides the action is kept.
    kept = ("agent", "policy", "representation", "activation", "normalize", "use_obsnorm", "obsnorm_range")
    decisive = (*kept, "activation_action", "atom_num", "quantile_num", "v_min", "v_max")
    return agent, {key: config[key] for key in decisive if key in config}


def run(folder, preset, actions, changes, scratch):
    agent, config = agent_for(preset, actions, changes, scratch)
    roughen(agent.policy)
    if actions is not HYBRID:
        agent.obs_rms.update(observations(0, 4096, WIDTH))
    agent.save_model("final_train_model.pth", str(folder))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    memory = [agent.policy.init_hidden(ROWS)] if config["agent"] == "DRQN" else None
    agent.epsilon = agent.noise_scale = 0.0

    def act(obs, first):
        if actions is HYBRID:
            made = [agent.get_actions(row) for row in obs]
            low, size = np.concatenate(agent.action_low), np.concatenate(agent.action_range)
            return [[choice, *(size * (params + 1) / 2 + low)] for choice, _, params in made]
        obs = agent._process_observation(obs)
        if memory is None:
            made = agent.get_actions(obs, **({} if "Noisy" in config["agent"] else {"test_mode": True}))
            return made["actions"] if isinstance(made, dict) else made
        for row in np.flatnonzero(first):
            memory[0] = agent.policy.init_hidden_item(memory[0], row)
        made = agent.get_actions(obs, 0.0, memory[0])
        memory[0] = made["rnn_hidden_next"]
        return made["actions"]

    record(folder, act, WIDTH)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in CASES.items():
            record_case(Path(sys.argv[1]) / f"xuance-1.4-{name}", run, *case, scratch)
