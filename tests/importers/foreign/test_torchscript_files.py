import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from policyport import InputError, export_policy, import_policy, load_agent
from policyport.contract import spaces
from tests.importers.foreign import scripts
from tests.importers.foreign.episodes import ROWS, STEPS, assert_acts_like, observations, rollout, runners

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


@pytest.fixture
def save(tmp_path):
    def save(kind, compile=torch.jit.script, **extra_files):
        torch.manual_seed(0)
        torch.jit.save(compile(kind()), tmp_path / "policy.pt", _extra_files=extra_files)
        return tmp_path / "policy.pt"

    return save


def as_its_author_runs_it(path, *inputs, call=lambda module, *x: module(*(each[None] for each in x))):
    """A fresh copy of the file for each episode, one observation at a time."""
    episodes = []
    for row in range(ROWS):
        module = torch.jit.load(path).eval()
        getattr(module, "reset_memory", list)()
        made = [call(module, *(torch.tensor(x[step, row]) for x in inputs)) for step in range(STEPS)]
        episodes.append([(y[0] if isinstance(y, tuple) else y).detach().numpy().ravel() for y in made])
    return np.swapaxes(episodes, 0, 1)


@pytest.mark.parametrize(
    ("kind", "width", "state"),
    [
        (scripts.Normalized, 11, 0),
        (scripts.Estimator, 37, 0),
        (scripts.MixesRows, 6, 0),
        (scripts.Branches, 6, 0),
        (scripts.HiddenLstm, 7, 32),
        (scripts.AssignedGru, 7, 8),
        (scripts.ShiftedHistory, 5, 20),
        (scripts.Counter, 5, 5),
        (scripts.Transformer, 20, 0),
    ],
)
def test_scripted_files_act_as_before_at_any_batch_size(save, kind, width, state):
    path = save(kind)
    policy, obs = import_policy(path), observations(width)
    assert policy.observation_space.shape == (width,)
    assert sum(slot.size for slot in policy.spec().state) == state
    assert_acts_like(policy, {"obs": obs}, as_its_author_runs_it(path, obs))


def test_a_file_without_a_batch_axis_gets_one(save):
    path, obs = save(scripts.Unbatched), observations(9)
    assert_acts_like(import_policy(path), {"obs": obs}, as_its_author_runs_it(path, obs, call=lambda f, x: f(x)))


def test_a_frozen_file_shows_its_width_in_its_constants(save):
    path, obs = (
        save(lambda: scripts.mlp(13, 3), lambda x: torch.jit.freeze(torch.jit.script(x.eval()))),
        observations(13),
    )
    assert_acts_like(import_policy(path), {"obs": obs}, as_its_author_runs_it(path, obs))


def test_a_traced_file_remembers_the_shape_of_its_images(save):
    network = lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2))  # noqa: E731
    path, obs = save(network, lambda x: torch.jit.trace(x, torch.zeros(4, 2, 6, 5))), observations(2, 6, 5)
    assert_acts_like(import_policy(path), {"obs": obs}, as_its_author_runs_it(path, obs))


class Overwrites(nn.Module):
    """Writes an estimate into its observation, and takes its other inputs in a tuple."""

    def __init__(self):
        super().__init__()
        self.estimate, self.actor = nn.Linear(3, 2), nn.Linear(300 + 8 + 3, 2)

    def forward(self, obs, others):
        obs[:, 3:5] = self.estimate(obs[:, :3])
        return self.actor(torch.cat([obs, others[0].flatten(1), others[1]], 1))


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_traced_example_is_read_whatever_forward_does_with_it(save):
    example = torch.zeros(1, 300), (torch.zeros(1, 2, 4), torch.zeros(1, 3))
    ports = import_policy(save(Overwrites, lambda x: torch.jit.trace(x, example))).spec().inputs
    assert {x.name: x.shape for x in ports} == {"obs.obs": (300,), "obs.others.0": (2, 4), "obs.others.1": (3,)}


def test_nan_weights_are_bad_input(save):
    def diverged():
        network = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
        network[0].weight.data[1, 2] = torch.nan
        return network

    with pytest.raises(InputError, match="NaN weights"):
        import_policy(save(diverged))


def test_a_float16_file_is_refused_before_it_can_fail_its_check(save):
    with pytest.raises(InputError, match="again in float32"):
        import_policy(save(lambda: nn.Linear(3, 2).half()))


def test_optional_recurrent_arguments_become_state(save):
    path, obs = save(scripts.Explicit), observations(7)
    module, state, expected = torch.jit.load(path), None, []
    for step in obs:
        action, state = module(torch.tensor(step), state)
        expected.append(action.detach().numpy())
    assert_acts_like(import_policy(path), {"obs": obs}, np.array(expected))


def test_several_inputs_become_a_dict_and_named_outputs_are_offered(save, tmp_path):
    path, proprio, history = save(scripts.TwoInputs), observations(6), observations(30)
    export_policy(import_policy(path), tmp_path / "out", outputs=["value"])
    value, actions = torch.jit.load(path)(torch.tensor(proprio[0]), torch.tensor(history[0]))
    made = torch.jit.load(tmp_path / "out/policy.pt")(torch.tensor(history[0]), torch.tensor(proprio[0]))
    torch.testing.assert_close(made, (actions, value))
    acted = load_agent(tmp_path / "out", backend="onnx").act({"proprio": proprio[0], "history": history[0]})
    np.testing.assert_allclose(acted, actions.detach(), atol=1e-6)


@pytest.mark.parametrize(("order", "padding"), [("newest_first", "zeros"), ("oldest_first", "repeat")])
def test_a_frame_stack_moves_into_the_state(save, order, padding):
    path, obs = save(lambda: scripts.mlp(12, 3)), observations(4)
    before = np.repeat(obs[:1], 2, 0) * (padding == "repeat")
    frames = [np.concatenate([before, obs])[age : age + STEPS] for age in range(3)]
    stacked = np.concatenate(frames[::-1] if order == "newest_first" else frames, -1)
    bounds = spaces.Box.between([-0.1, -9, 0], [0.1, 0, 9], (3,))
    policy = import_policy(path, frame_stack=3, frame_order=order, frame_padding=padding, action_space=bounds)
    assert_acts_like(policy, {"obs": obs}, as_its_author_runs_it(path, stacked).clip(*bounds.bounds()))


def test_hidden_memory_is_gone_from_the_saved_module(save):
    """Attributes would be shared by the threads that call it."""
    runner, obs = runners(import_policy(save(scripts.HiddenLstm)))[-1], observations(7)
    assert "Attr" not in str(runner.module.inlined_graph) and "Loop" not in str(runner.module.inlined_graph)
    episodes = [{"obs": obs * scale} for scale in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ports: rollout(runner, ports), episodes))
    np.testing.assert_allclose(together, [rollout(runner, ports) for ports in episodes], atol=1e-6)


def test_extra_files_are_kept_in_both_formats(save, tmp_path):
    export_policy(import_policy(save(scripts.HiddenLstm, joints="hip,knee", blob=b"\xff\x00")), tmp_path / "out")
    extra_files = {"joints": "", "blob": ""}
    torch.jit.load(tmp_path / "out/policy.pt", _extra_files=extra_files)
    assert extra_files == {"joints": b"hip,knee", "blob": b"\xff\x00"}
    assert {x.key: x.value for x in onnx.load(tmp_path / "out/policy.onnx").metadata_props}["joints"] == "hip,knee"


def test_a_file_traced_on_a_gpu_runs_here(save, tmp_path):
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor = scripts.mlp(6, 3)

        def forward(self, x):
            return self.actor(torch.cat([x, torch.ones(x.size(0), 2, device=x.device)], 1))

    path, obs = save(Padded, lambda x: torch.jit.trace(x, torch.zeros(1, 4))), observations(4)
    with zipfile.ZipFile(path) as reader, zipfile.ZipFile(tmp_path / "gpu.pt", "w") as writer:
        members = {name: reader.read(name) for name in reader.namelist()}
        assert any(b'device("cpu")' in data for data in members.values())
        for name, data in members.items():
            writer.writestr(name, data.replace(b'device("cpu")', b'device("cuda:0")') if name.endswith(".py") else data)
    assert_acts_like(import_policy(tmp_path / "gpu.pt"), {"obs": obs}, as_its_author_runs_it(path, obs))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (scripts.Joined, "acts differently on .* --input-shapes"),
        (scripts.AnyLength, "acts differently on .* observation_space"),
        (scripts.Sampling, "draws random numbers"),
        (scripts.GrowingList, "'seen', which starts as list"),
    ],
)
def test_what_cannot_be_known_or_checked_is_refused(save, kind, message):
    with pytest.raises(InputError, match=message):
        import_policy(save(kind))


def test_options_settle_open_shapes(save):
    given = import_policy(save(scripts.AnyLength), observation_space=spaces.Box(shape=(15,)))
    assert given.spec().inputs[0].shape == (15,)
    given = import_policy(save(scripts.Joined), options={"input_shapes": {"a": [1, 3], "b": [1, 7]}})
    assert [str(port) for port in given.spec().inputs] == ["obs.a: float32[B, 3]", "obs.b: float32[B, 7]"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observation_space": spaces.Box(shape=(12,))}, "does not fit Box"),
        ({"action_space": spaces.Discrete(n=4)}, "does not fit Discrete"),
        ({"frame_stack": 11}, "frame-order"),
        ({"frame_stack": 2, "frame_order": "oldest_first", "frame_padding": "zeros"}, "does not divide"),
        ({"activation": "elu"}, "does not apply"),
        ({"options": {"input_shapes": {"y": [1, 11]}}}, "no input 'y'"),
        ({"options": {"actions_output": "y"}}, "Unknown option"),
    ],
)
def test_options_that_do_not_fit_the_file_are_refused(save, options, message):
    with pytest.raises(InputError, match=message):
        import_policy(save(scripts.Normalized), **options)
