"""What the recorders share. They run beside a training library, and without policyport."""

import shutil

import numpy as np
import torch

STEPS, ROWS = 8, 3
_RANDOM = torch.Generator().manual_seed(0)


def observations(seed, rows, width):
    """Far from zero mean and unit variance, so that a missing normaliser shows."""
    noise = np.random.default_rng(seed).standard_normal((rows, width))
    return (noise * np.geomspace(0.02, 4, width) + np.linspace(-3, 2, width)).astype(np.float32)


def roughen(module):
    """Fresh biases are zero and fresh last layers tiny, which would hide faults."""
    with torch.no_grad():
        for name, weight in module.named_parameters():
            draw = torch.rand if name.endswith(("std", "std_param")) else torch.randn
            weight += (0.5 if weight.dim() > 1 else 0.1) * draw(weight.shape, generator=_RANDOM) * weight.requires_grad


def record_case(folder, run, *case):
    """Random weights often choose one action always, or stay at a bound, and then any importer would pass."""
    for _ in range(40):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        torch.manual_seed(0)
        run(folder, *case)
        columns = np.load(folder / "expected.npz")["action"].reshape(STEPS * ROWS, -1).T
        if all(np.unique(column, return_counts=True)[1].max() < 0.7 * len(column) for column in columns):
            return
    raise RuntimeError(f"The actions of {folder.name} never varied.")


def record(folder, act, width, **others):
    """`act(obs, first)` is the library's own inference. Some observations are past any normaliser's clip."""
    obs = np.array([observations(step, ROWS, width) * (4 if step % 4 == 3 else 1) for step in range(STEPS)])
    first = np.zeros((STEPS, ROWS), bool)
    first[0], first[5, 1] = True, True
    with torch.no_grad():
        action = np.array([np.array(act(*step)) for step in zip(obs, first, strict=True)])
    np.savez_compressed(folder / "expected.npz", obs=obs, first=first, action=action, **others)
