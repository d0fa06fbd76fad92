import json
from functools import partial

import gymnasium
import numpy as np
import onnx
import pytest
from gymnasium.vector import AutoresetMode
from scipy import stats

from policyport import InputError, check_bundle, load_agent
from tests.parity.envs import Doors, alone, doors
from tests.parity.planting import doctored, edited_onnx

gymnasium.register("policyport-tests/Doors-v0", Doors)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_returns_are_those_of_a_plain_loop_in_each_mode(mode, bundle_of):
    bundle = bundle_of("masked_lstm")
    report = check_bundle(bundle, backends="onnx", env=partial(doors, mode), episodes=7, seed=3)

    agent = load_agent(bundle, "eager")
    episodes = [episode for row, count in enumerate((3, 2, 2)) for episode in alone(agent, 3 + row, count)]
    returns = [sum(reward for reward, _ in episode) for episode in episodes]
    interval = stats.t.interval(0.95, 6, np.mean(returns), stats.sem(returns))
    assert report.passed
    for side in (report.closed_loop.exported, report.closed_loop.reference):
        assert list(side.returns) == returns
        assert side.interval == pytest.approx(interval)


def test_the_command_reports_both_returns(bundle_of, check):
    arguments = (bundle_of("masked_lstm"), "--backend", "onnx", "--env", "policyport-tests/Doors-v0", "--episodes", 4)
    status, out, _ = check(*arguments, "--json")
    loop = json.loads(out)["reports"][0]["closed_loop"]
    assert (status, loop["backend"], len(loop["exported"]["returns"])) == (0, "onnx", 4)
    assert check(*arguments)[1].count("95% interval") == 2


def test_a_fault_that_only_the_environments_observations_reach_is_found(bundle_of, tmp_path):
    def mirror_one_value(model):
        """obs = -obs wherever it is exactly 0.25."""
        for node in model.graph.node:
            node.input[:] = ["bent" if name == "obs" else name for name in node.input]
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.25), "rare"))
        steps = [("Equal", ["obs", "rare"], "hit"), ("Neg", ["obs"], "neg"), ("Where", ["hit", "neg", "obs"], "bent")]
        for index, (kind, inputs, output) in enumerate(steps):
            model.graph.node.insert(index, onnx.helper.make_node(kind, inputs, [output]))

    def env():
        return gymnasium.wrappers.TransformObservation(Doors(), lambda obs: np.round(obs * 4) / 4, None)

    bundle = bundle_of("masked_lstm")
    copy = doctored(bundle, tmp_path / "copy", {"policy.onnx": edited_onnx(bundle, mirror_one_value)})
    assert check_bundle(copy, backends="onnx").passed
    failure = check_bundle(copy, backends="onnx", env=env, episodes=40, failures=tmp_path).verdicts[0].failure
    assert failure.case == "the episodes of the given environment"


def test_a_file_that_breaks_the_environment_fails_without_a_traceback(bundle_of, check, tmp_path):
    def choose_the_worst(model):
        next(node for node in model.graph.node if node.op_type == "ArgMax").op_type = "ArgMin"

    bundle = bundle_of("masked_lstm")
    copy = doctored(bundle, tmp_path / "copy", {"policy.onnx": edited_onnx(bundle, choose_the_worst)})
    status, out, _ = check(copy, "--backend", "onnx", "--env", "policyport-tests/Doors-v0")
    assert status == 1
    assert "stopped with this file acting" in out


@pytest.mark.parametrize(
    ("env", "words"),
    [("Nowhere-v0", "Cannot make"), ("CartPole-v1", r"Discrete\(2\), and the policy has"), (Doors(), "a function")],
)
def test_an_unfit_environment_is_refused(env, words, bundle_of):
    with pytest.raises(InputError, match=words):
        check_bundle(bundle_of("masked_lstm"), backends="onnx", env=env)
