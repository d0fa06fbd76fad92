"""A damaged run imports or is bad input, and never ends in a traceback."""

import numpy as np
import pytest

from policyport import InputError, import_policy


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("rsl_rl-6.1-squashed", "*.pt"),
        ("rsl_rl-5.0-state-std", "*.yaml"),
        ("rl_games-1.6.5-lstm-joined", "*.pth"),
        ("rl_games-1.6.5-sac", "*.yaml"),
        ("xuance-1.4-drqn", "*.pth"),
        ("xuance-1.4-ddpg", "*.npy"),
        ("rllib-2.5-c51", "policy_state.pkl"),
        ("rllib-2.61-module-lstm", "default_policy/*.pkl"),
    ],
)
@pytest.mark.parametrize("trials", [12, pytest.param(600, marks=pytest.mark.slow)])
def test_changed_bytes(copy, name, pattern, trials):
    folder, random, refused = copy(name).folder, np.random.default_rng(trials), 0
    files = sorted(folder.rglob(pattern))
    for trial in range(trials):
        file = files[trial % len(files)]
        whole = file.read_bytes()
        data = np.frombuffer(whole, np.uint8).copy()
        data[random.integers(min(len(data), 4000), size=2)] ^= np.uint8(1 << random.integers(7))
        file.write_bytes(data.tobytes())
        try:
            import_policy(folder)
        except InputError:
            refused += 1
        file.write_bytes(whole)
    assert refused
