import numpy as np
import pytest

from policyport import InputError, check_bundle
from policyport.parity.observations import observed_case
from policyport.parity.reference import Reference
from tests.parity.policies import POLICIES

ROWS = np.random.default_rng(0).normal(size=(12, 6))
GOAL, POSITION = ROWS[:, :3], ROWS[:, 3:]


def case_of(policy, path, arrays):
    np.savez(path, **arrays) if isinstance(arrays, dict) else np.save(path, arrays)
    return observed_case(path, Reference.of_policy(POLICIES[policy]())).vectors


@pytest.mark.parametrize(
    ("arrays", "leading"),
    [
        (ROWS, (12, 1)),
        (ROWS[0], (1, 1)),
        (np.asfortranarray(ROWS).astype(">f8"), (12, 1)),
        (ROWS.reshape(4, 3, 6), (4, 3)),
        ({"arr_0": ROWS}, (12, 1)),
        ({"Observations": ROWS, "rewards": ROWS[:, 0]}, (12, 1)),
    ],
)
def test_observations_are_read_as_people_save_them(arrays, leading, tmp_path):
    vectors = case_of("clipped", tmp_path / ("x.npz" if isinstance(arrays, dict) else "x.npy"), arrays)
    assert vectors.first.shape == leading
    np.testing.assert_array_equal(vectors.expected.inputs["obs"], ROWS[: np.prod(leading)].astype(np.float32))


def test_steps_follow_each_other_until_an_episode_starts(tmp_path):
    first = np.arange(12) == 5
    vectors = case_of("goal_gru", tmp_path / "x.npz", {"obs.goal": GOAL, "position": POSITION, "first": first})
    state, after = vectors.expected.inputs["state"], vectors.expected.answers["next_state"]
    assert np.flatnonzero(~state.any(1)).tolist() == [0, 5]
    np.testing.assert_allclose(state[6:], after[5:-1], atol=1e-6)


@pytest.mark.parametrize(
    ("policy", "arrays", "words"),
    [
        ("clipped", {"obs": ROWS.T}, r"shape \(6, 12\)"),
        ("clipped", {"obs": ROWS[:0]}, "at least one step"),
        ("clipped", {"obs": np.where(np.arange(12)[:, None] == 3, np.nan, ROWS)}, "NaN or infinity in row 3"),
        ("clipped", {"obs": ROWS * 1e300}, "NaN or infinity"),
        ("clipped", {"obs": np.array([{"a": 1}])}, "without pickled objects"),
        ("clipped", {"obs": ROWS.astype(str)}, "real numbers"),
        ("goal_gru", {"goal": GOAL}, "no array is named 'obs.position'"),
        ("goal_gru", {"goal": GOAL, "position": POSITION[:5]}, "different numbers of steps"),
        ("masked_lstm", {"obs": ROWS[:, :4], "mask": np.zeros((12, 5))}, "no allowed action"),
        ("pixels", {"obs": np.full((2, 32, 32, 3), 0.5)}, "whole numbers"),
    ],
)
def test_unusable_observations_are_refused_by_name(policy, arrays, words, tmp_path):
    with pytest.raises(InputError, match=f"x.npz.*{words}"):
        case_of(policy, tmp_path / "x.npz", arrays)


def test_every_recorded_row_is_compared(bundle_of, tmp_path):
    np.save(tmp_path / "x.npy", np.tile(ROWS, (100, 1)))
    plain, more = (check_bundle(bundle_of("clipped"), backends="onnx", obs=x) for x in (None, tmp_path / "x.npy"))
    assert more.passed
    assert more.verdicts[0].rows >= plain.verdicts[0].rows + 1200 - 127
