"""Views and padding, against their definitions written out one value at a time."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from policyport import InputError, build_policy
from policyport.models.step.memory import Memory
from policyport.models.step.views import View
from policyport.models.training.padding import concatenate, pad_sequences, sequence_mask
from policyport.models.training.trajectory import PPO_VIEWS, Trajectory, merge_views
from tests.models.cases import BUTTONS, FEEDBACK, VECTOR

examples = settings(max_examples=80, deadline=None, derandomize=True, database=None)
INITIAL = torch.tensor([-7.0, -8.0])
SHAPES = {"obs": (2, 2), "actions": (), "rewards": (), "state_out_0": (2,)}


def episode(steps):
    """Every value is different, and none is zero."""
    return {
        "obs": torch.arange(1.0, 4 * steps + 5).reshape(-1, 2, 2),
        "actions": torch.arange(100, 100 + steps),
        "rewards": torch.arange(200.0, 200 + steps),
        "state_out_0": torch.arange(300.0, 300 + 2 * steps).reshape(-1, 2),
    }


def by_definition(columns, view, t):
    column = columns[view.data_col]

    def at(step):
        if 0 <= step < len(column):
            return column[step]
        if step < 0 and view.data_col == "obs" and view.obs_padding == "repeat":
            return column[0]
        return INITIAL if step < 0 and view.data_col == "state_out_0" else torch.zeros_like(column[0])

    values = [at(t + offset) for offset in view.offsets()]
    return values[0] if len(values) == 1 else torch.stack(values)


@st.composite
def views(draw, acting):
    column = draw(st.sampled_from(list(SHAPES)))
    offsets = st.integers(-6, (0 if column == "obs" else -1) if acting else 4)
    span = st.tuples(offsets, offsets, st.integers(1, 3)).map(lambda x: f"{min(x[:2])}:{max(x[:2])}:{x[2]}")
    return View(
        column,
        draw(offsets | st.lists(offsets, min_size=1, max_size=4) | span),
        SHAPES[column],
        batch_repeat_value=draw(st.integers(1, 3)),
        used_for_compute_actions=acting,
        obs_padding=draw(st.sampled_from(["repeat", "zeros"])),
        dtype="int64" if column == "actions" else "float32",
    )


def add(trajectory, columns, t):
    step = columns["actions"][t], columns["rewards"][t], columns["obs"][t + 1]
    trajectory.add(*step, state_out_0=columns["state_out_0"][t])


@examples
@given(views(acting=False), st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_training_rows_read_earlier_fragments_and_zeros_past_the_end(view, lengths):
    columns = episode(sum(lengths))
    trajectory = Trajectory(merge_views({"x": view}, initial_states=[INITIAL]), columns["obs"][0])
    for start, stop in pairwise([0, *np.cumsum(lengths)]):
        for t in range(start, stop):
            add(trajectory, columns, t)
        rows = [by_definition(episode(stop), view, t) for t in range(start, stop, view.batch_repeat_value)]
        assert_close(trajectory.fragment()["x"], torch.stack(rows), atol=0, rtol=0)


@examples
@given(st.lists(views(acting=True), min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 4))
def test_acting_and_the_exported_state_see_the_same(drawn, steps, fragment_length):
    declared = {f"x{i}": replace(view, obs_padding=drawn[0].obs_padding) for i, view in enumerate(drawn)}
    merged, columns = merge_views(declared, initial_states=[INITIAL]), episode(steps)
    trajectory = Trajectory(merged, columns["obs"][0])
    memory = Memory({name: merged[name] for name in declared} | {"state": merged["state_in_0"]}, SHAPES)
    state = torch.zeros(1, sum(memory.sizes))
    for t in range(steps):
        # The reward port holds the last episode's reward at the start of a new one.
        arriving = {"obs": columns["obs"][t][None], "rewards": columns["rewards"][t - 1][None]}
        remembered, timelines = memory.read(state, arriving)
        for name, view in declared.items():
            expected = by_definition(columns, view, t)[None]
            assert_close((trajectory.inputs()[name], remembered[name]), (expected, expected.float()), atol=0, rtol=0)
        state = memory.write(timelines, {name: column[t][None] for name, column in columns.items()})
        add(trajectory, columns, t)
        if t % fragment_length == 0:
            trajectory.fragment()


@pytest.mark.parametrize("view", [View("obs", 1), View("actions", 1), View("rewards", "-1:1")])
def test_acting_cannot_see_the_future(view):
    with pytest.raises(InputError, match=r"'x' reads .* does not exist yet"):
        Trajectory({"x": view}, [0.0]).inputs()


def test_this_steps_reward_is_zero_while_acting_and_is_never_deployed():
    declared = {"x": View("rewards", "-1:0")}
    trajectory = Trajectory(declared, [0.0])
    trajectory.add(0, 5.0, [1.0])
    assert trajectory.inputs()["x"].tolist() == [[5, 0]] and trajectory.fragment()["x"].tolist() == [[0, 5]]
    with pytest.raises(InputError, match=r"'x' reads .* does not exist yet"):
        Memory(declared, SHAPES)


def test_default_model_and_trainer_views_merge():
    model = {"vf_preds": View("rewards", -1), "hidden": View("obs", -1, used_for_training=False)}
    trajectory = Trajectory(merge_views(model, PPO_VIEWS, [INITIAL], max_seq_len=2), [0.0], 2, eps_id=7)
    obs = np.zeros(1, np.float32)
    for t in range(3):
        obs += 1  # Environments reuse their arrays.
        trajectory.add(t, 1, obs, done=t == 2, info={"at": t}, state_out_0=INITIAL + t, vf_preds=0.5)
    batch = trajectory.fragment()
    assert "hidden" in batch and "hidden" not in trajectory.for_training(batch)
    assert batch.pop("infos") == [{"at": 0}, {"at": 1}, {"at": 2}]
    expected = {
        "new_obs": [[1], [2], [3]],
        "prev_actions": [0, 0, 1],
        "prev_rewards": [0, 1, 1],
        "dones": [False, False, True],
        "eps_id": [7, 7, 7],
        "t": [0, 1, 2],
        "vf_preds": [0.5, 0.5, 0.5],
        "advantages": [0, 0, 0],
        "state_in_0": [[-7, -8], [-6, -7]],
        "seq_lens": [2, 1],
    }
    assert {name: batch[name].tolist() for name in expected} == expected


def test_a_view_takes_rllibs_arguments():
    view = View.of(data_col="actions", data_rel_pos="-2:-1", space=spaces.MultiDiscrete([2, 3]))
    assert_close(Trajectory({"x": view}, [0.0]).inputs()["x"], torch.zeros(1, 2, 2, dtype=torch.int64))
    with pytest.raises(InputError, match="no offset"):
        View.of(offset=1)


def test_a_column_cannot_appear_halfway():
    trajectory = Trajectory(merge_views({}), [0.0])
    trajectory.add(0, 0, [0.0])
    with pytest.raises(InputError, match="vf_preds"):
        trajectory.add(0, 0, [0.0], vf_preds=1.0)


@examples
@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1), st.integers(0, 1)), min_size=1, max_size=14),
    st.integers(1, 5),
    st.sampled_from([-1, "-2:-1"]),
)
def test_padding_keeps_every_step_in_its_own_sequence(ids, max_seq_len, shift):
    sequences = []
    for t in range(len(ids)):
        if t == 0 or ids[t] != ids[t - 1] or len(sequences[-1]) == max_seq_len:
            sequences.append([])
        sequences[-1].append(t + 1)
    length, steps = max(map(len, sequences)) if shift == -1 else max_seq_len, torch.arange(1, len(ids) + 1)
    batch = dict(zip(("eps_id", "agent_index", "unroll_id"), torch.tensor(ids).T, strict=True))
    batch |= {"obs": steps[:, None], "state_in_0": -steps, "infos": steps.tolist()}
    views = {"state_in_0": View("state_out_0", shift)}

    padded = pad_sequences(batch, max_seq_len, views)
    expected = [step for sequence in sequences for step in sequence + [0] * (length - len(sequence))]
    assert padded["obs"][:, 0].tolist() == expected
    assert padded["infos"] == [step or None for step in expected]
    assert padded["state_in_0"].tolist() == [-sequence[0] for sequence in sequences]
    assert sequence_mask(padded["seq_lens"], length).flatten().tolist() == [step > 0 for step in expected]
    assert_close(pad_sequences(padded, max_seq_len, views)["obs"], padded["obs"])


def test_a_batch_without_state_is_left_alone():
    batch = {"obs": torch.ones(3), "eps_id": torch.tensor([0, 0, 1])}
    assert_close(pad_sequences(batch, 2), batch)


def test_a_column_of_the_wrong_length_is_named():
    with pytest.raises(InputError, match="obs has 4 rows"):
        pad_sequences({"obs": torch.ones(4), "state_in_0": torch.ones(2), "seq_lens": [3, 2]}, 3)


@torch.no_grad()
def test_a_padded_batch_replays_what_acting_computed():
    network = build_policy("lstm_wrapper", VECTOR, BUTTONS, seed=0, max_seq_len=3, **FEEDBACK).network
    views, fragments, logits = merge_views(network.views()), [], []
    for steps in (7, 2):
        trajectory = Trajectory(views, torch.randn(5), max_seq_len=3)
        for t in range(steps):
            made = network.act(trajectory.inputs(), False)
            logits.append(made["scores"][0])
            trajectory.add(t % 4, t / 2, torch.randn(5), state_out_0=made["state_out_0"][0])
        fragments.append(trajectory.for_training(trajectory.fragment()))
    batch = pad_sequences(concatenate(fragments), 3, views)
    obs, *previous = (batch[name].unflatten(0, (-1, 3)) for name in ("obs", "prev_actions", "prev_rewards"))
    replayed = network(obs, *batch["state_in_0"].chunk(2, 1), *previous)["logits"]
    assert_close(replayed[sequence_mask(batch["seq_lens"], 3)], torch.stack(logits))
