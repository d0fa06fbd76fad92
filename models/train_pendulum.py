"""A continuous policy: `td3` swings the pendulum up (Fujimoto et al., 2018)."""

from pathlib import Path

import tasks
import torch
from torch.nn.functional import mse_loss

from policyport import build_policy
from policyport.models.weights import save_weights

STEPS, WARM_UP, BATCH, GAMMA, REWARD_SCALE = 14_000, 500, 128, 0.98, 0.1

torch.manual_seed(0)
env = tasks.pendulum()
sizes = {"actor_hidden_size": [64, 64], "critic_hidden_size": [64, 64]}
policy = build_policy("td3", env.observation_space, env.action_space, **sizes)
network = policy.network
actor_optimizer = torch.optim.Adam(network.actor_parameters(), 1e-3, fused=True)
critic_optimizer = torch.optim.Adam(network.critic_parameters(), 2e-3, fused=True)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def learn(rows, moves_actor):
    obs, action, reward, next_obs = rows.split([3, 1, 1, 3], 1)
    target = reward[:, 0] + GAMMA * network.q_target(next_obs)  # The pendulum never terminates.
    descend(critic_optimizer, sum(mse_loss(q, target) for q in network.q_action(obs, action)))
    if moves_actor:
        descend(actor_optimizer, -network.q_policy(obs).mean())
        network.soft_update(0.02)


replay = torch.empty(STEPS, 8)
obs = torch.as_tensor(env.reset(seed=0)[0])
for step in range(STEPS):
    action = network.explore(obs[None], 1.0 if step < WARM_UP else 0.2)[0].detach()
    # The network acts in [-1, 1]. The exported step rescales by itself.
    next_obs, reward, _, truncated, _ = env.step(action.numpy() * env.action_space.high)
    replay[step] = torch.tensor([*obs, *action, reward * REWARD_SCALE, *next_obs])
    obs = torch.as_tensor(env.reset()[0] if truncated else next_obs)
    if step >= WARM_UP:
        learn(replay[torch.randint(step, (BATCH,))], moves_actor=step % 2 == 0)
save_weights(policy, Path(__file__).with_name("pendulum.safetensors"))
