import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.ports import Port, StepSpec
from policyport.contract.tolerance import EPS32, Expected, Judgement, rounding_bound
from policyport.contract.vectors import Vectors, dump_vectors, load_vectors

BOUND = 1e-3
SPEC = StepSpec(
    inputs=(Port(name="obs", dtype="float32", shape=(1,)), Port(name="mask", dtype="bool", shape=(3,))),
    outputs=(Port(name="action", dtype="int64", shape=()),),
    scores=Port(name="scores", dtype="float32", shape=(3,)),
    observation_space=spaces.Box(shape=(1,)),
    action_space=spaces.Discrete(n=3, start=-1),
    choices=(3,),
)


def expected(scores, mask=(True, True, True)):
    scores, mask = np.array([scores], float), np.array([mask])
    answers = {"action": np.where(mask, scores, -np.inf).argmax(1) - 1, "scores": scores}
    inputs = {"obs": np.zeros((1, 1), np.float32), "mask": mask}
    return Expected(inputs, answers, {"scores": np.full((1, 3), BOUND)}, np.zeros(1, bool))


def test_the_bound_is_eight_times_the_references_error_plus_32_roundings():
    assert rounding_bound(np.array([240.0]), np.array([240.0001])) == pytest.approx(8e-4 + 32 * EPS32 * 240)
    assert rounding_bound(np.array([1e-9]), np.array([1e-9])) == 32 * EPS32


@settings(derandomize=True, deadline=None)
@given(st.floats(1e-9, 1).filter(lambda gap: abs(gap - 2 * BOUND) > 1e-9))
def test_another_choice_is_excused_only_within_twice_the_bound(gap):
    judgement = Judgement(SPEC)
    mismatch = judgement.add(expected([-5, 1, 1 - gap]), {"action": np.array([1])})
    assert (mismatch is None) == (gap < 2 * BOUND) == bool(judgement.near_ties)
    assert (judgement.choices, judgement.agreed) == (1, 0)


@pytest.mark.parametrize("action", [1, 2, -2])
def test_a_tie_is_no_excuse_for_an_illegal_choice(action):
    judgement = Judgement(SPEC)
    assert "forbids" in judgement.add(expected([1, 1, 1], [True, True, False]), {"action": np.array([action])}).problem
    assert judgement.illegal == 1


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 2 + 1.01 * BOUND])
def test_wrong_scores_fail_although_the_choice_is_right(wrong):
    mismatch = Judgement(SPEC).add(expected([0, 2, 5]), {"action": np.array([1]), "scores": np.array([[0, wrong, 5]])})
    assert (mismatch.output, mismatch.row, mismatch.element) == ("scores", 0, 1)


@pytest.mark.parametrize("action", [np.array(1), np.array([[1]]), np.array([1.0])])
def test_a_wrong_shape_or_type_is_never_broadcast(action):
    assert "should be int64[1]" in Judgement(SPEC).add(expected([0, 2, 5]), {"action": action}).problem


def test_vectors_come_back_as_they_were_saved():
    saved = expected([0, 2, 5], [True, True, False])
    loaded = load_vectors(dump_vectors(Vectors(saved, np.ones((1, 1), bool)), SPEC), SPEC).expected
    for part in ("inputs", "answers", "bounds"):
        for name, array in getattr(saved, part).items():
            np.testing.assert_allclose(getattr(loaded, part)[name], array, rtol=EPS32)


def test_vectors_with_an_endless_bound_are_refused():
    endless = expected([0, 2, 5])
    endless.bounds["scores"][...] = np.inf
    with pytest.raises(InputError, match="not a positive number"):
        load_vectors(dump_vectors(Vectors(endless, np.ones((1, 1), bool)), SPEC), SPEC)
