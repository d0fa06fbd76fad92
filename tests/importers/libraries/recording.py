"""What the recorders share. They run beside a training library, and without policyport."""

import numpy as np
import torch

STEPS, ROWS = 8, 3


def observations(seed, rows, width):
    """Far from zero mean and unit variance, so that a missing normaliser shows."""
    noise = np.random.default_rng(seed).standard_normal((rows, width))
    return (noise * np.geomspace(0.02, 4, width) + np.linspace(-3, 2, width)).astype(np.float32)


def roughen(module):
    """Fresh biases are zero and fresh last layers tiny, which would hide faults."""
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight += 0.3 * (
                torch.rand_like(weight) if name.endswith(("std", "std_param")) else torch.randn_like(weight)
            )


def record(folder, act, width):
    """`act(obs, first)` is the library's own inference. Some observations are past any normaliser's clip."""
    obs = np.array([observations(step, ROWS, width) * (4 if step % 4 == 3 else 1) for step in range(STEPS)])
    first = np.zeros((STEPS, ROWS), bool)
    first[0], first[5, 1] = True, True
    with torch.no_grad():
        action = np.array([np.array(act(*step)) for step in zip(obs, first, strict=True)])
    np.savez_compressed(folder / "expected.npz", obs=obs, first=first, action=action)
