"""A recurrent policy: `actor_critic_recurrent` balances CartPole without seeing any speed, by PPO."""

from pathlib import Path

import ppo
import tasks
import torch

from policyport import build_policy
from policyport.models.weights import save_weights

torch.manual_seed(0)
envs = tasks.many(tasks.blind_cartpole, 64)
policy = build_policy(
    "actor_critic_recurrent",
    envs.single_observation_space,
    envs.single_action_space,
    input_block="normalize",
    backbone={"rnn_type": "gru", "hidden_size": 32},
)
# Angles are small numbers, and their changes smaller. Scale the inputs by how they vary under random play.
envs.reset(seed=0)
envs.action_space.seed(0)
for _ in range(100):
    policy.network.update_obs_rms(torch.as_tensor(envs.step(envs.action_space.sample())[0]))
ppo.train(policy.network, envs, updates=300, learning_rate=1e-2)
save_weights(policy, Path(__file__).with_name("blind_cartpole.safetensors"))
