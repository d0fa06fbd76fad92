"""A short PPO (Schulman et al., 2017) for the `actor_critic_*` families, recurrent or not."""

import numpy as np
import torch

GAMMA, LAMBDA, CLIP, REWARD_SCALE = 0.99, 0.95, 0.2, 0.05


def train(network, envs, updates, steps=32, epochs=8, learning_rate=3e-3):
    """`envs` is a vector environment that resets in the same step."""
    optimizer = torch.optim.Adam(network.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, updates)
    obs = torch.as_tensor(envs.reset(seed=0)[0])
    # Empty for a network without memory, so that `*state` serves both kinds.
    state = [network.zero_state(envs.num_envs)] if network.views() else []
    for _ in range(updates):
        first_state = state
        rollout, obs, state = collect(network, envs, obs, state, steps)
        memory = [*first_state, rollout["done"]] if state else []
        advantage = (rollout["advantage"] - rollout["advantage"].mean()) / (rollout["advantage"].std() + 1e-8)
        for _ in range(epochs):
            now = network.evaluate(rollout["obs"], rollout["action"], *memory)
            ratio = (now["logprob"] - rollout["logprob"]).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
            value_error = (now["value"] - rollout["value"] - rollout["advantage"]).square().mean()
            optimizer.zero_grad()
            (value_error - gain).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()
        schedule.step()


@torch.no_grad()
def collect(network, envs, obs, state, steps):
    rows = []
    for _ in range(steps):
        made = network.step(obs, *state)
        next_obs, reward, terminated, truncated, _ = envs.step(made["action"].numpy())
        done = torch.as_tensor(terminated | truncated)
        # An episode that ran out of time would have gone on at about its current value.
        reward = torch.as_tensor(np.float32(reward * REWARD_SCALE)) + GAMMA * made["value"] * torch.as_tensor(truncated)
        rows.append(made | {"obs": obs, "reward": reward, "done": done})
        obs, state = torch.as_tensor(next_obs), [made["state"] * ~done[:, None] for _ in state]

    advantage, next_value = 0.0, network.value(obs, *state)
    for row in reversed(rows):
        surprise = row["reward"] + GAMMA * next_value * ~row["done"] - row["value"]
        row["advantage"] = advantage = surprise + GAMMA * LAMBDA * advantage * ~row["done"]
        next_value = row["value"]
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}, obs, state
