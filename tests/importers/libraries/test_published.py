"""Policies that other people trained, against recordings of their authors' own exports."""

import gymnasium
import pytest

from policyport import InputError, export_policy, import_policy, load_agent
from tests.importers.libraries.replay import PUBLISHED, assert_replays, eager_agent

pytestmark = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="The published policies are not beside the checkout")


def found(*patterns):
    return sorted(str(path.relative_to(PUBLISHED)) for pattern in patterns for path in PUBLISHED.glob(pattern))


@pytest.mark.parametrize("name", found("rslrl-*"))
def test_rsl_rl_runs(name):
    folder = PUBLISHED / name
    if (folder / "agent.yaml").exists():
        policy = import_policy(folder)
    else:
        with pytest.raises(InputError, match="--activation"):
            import_policy(folder)
        policy = import_policy(folder, activation="elu")
    assert policy.source.library == "rsl_rl"
    assert_replays(eager_agent(policy), folder, 2e-4)


@pytest.mark.parametrize("name", found("*/*.onnx", "rslrl-*/exported.pt", "torchscript-*/*.pt"))
def test_model_files(name, tmp_path):
    for backend in export_policy(import_policy(PUBLISHED / name), tmp_path).bundle.formats:
        assert_replays(load_agent(tmp_path, backend=backend), (PUBLISHED / name).parent, 2e-4)


def test_the_rl_games_policy_balances_the_pole():
    agent = eager_agent(import_policy(PUBLISHED / "rlgames-cartpole", activation="relu"))
    env, lengths = gymnasium.make("CartPole-v1"), []
    for seed in range(5):
        (obs, _), done, steps = env.reset(seed=seed), False, 0
        while not done:
            obs, _, fell, timed_out, _ = env.step(agent.act(obs))
            done, steps = fell or timed_out, steps + 1
        lengths.append(steps)
    assert sum(lengths) / len(lengths) >= 402, "the return in the name of its author's file"
