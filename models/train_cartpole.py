"""A discrete policy: `actor_critic_separate` balances CartPole, by PPO."""

from pathlib import Path

import ppo
import tasks
import torch

from policyport import build_policy
from policyport.models.weights import save_weights

torch.manual_seed(0)
envs = tasks.many(tasks.cartpole, 32)
policy = build_policy("actor_critic_separate", envs.single_observation_space, envs.single_action_space)
ppo.train(policy.network, envs, updates=150)
save_weights(policy, Path(__file__).with_name("cartpole.safetensors"))
