import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper, parser
from torch import nn

from policyport import InputError, export_policy, import_policy
from policyport.cli.source_options import source_options
from policyport.contract import spaces
from policyport.export.foreign import convert
from tests.importers.foreign import scripts
from tests.importers.foreign.episodes import ROWS, STEPS, assert_acts_like, observations

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def write(tmp_path):
    """From ONNX's text form. Each keyword is a random weight of that shape."""

    def write(signature, body, opset=18, **weights):
        model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {signature} {{ {body} }}')
        random = np.random.default_rng(0)
        for name, shape in weights.items():
            array = shape if isinstance(shape, np.ndarray) else random.normal(0, 0.5, shape).astype(np.float32)
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        onnx.save(model, tmp_path / "policy.onnx")
        return tmp_path / "policy.onnx"

    return write


@pytest.fixture
def dense(write):
    return write("(float[1,6] x) => (float[1,3] y)", "y = MatMul(x, w)", w=(6, 3))


def ints(*values):
    return np.array(values, np.int64)


def row_by_row(path, obs, shape):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return np.array([[session.run(None, {name: x.reshape(shape)})[0].ravel() for x in step] for step in obs])


def operators(policy):
    return {node.op_type for node in onnx.load_from_string(convert(policy)["onnx"]).graph.node}


# x is [1, 12], m is x as [3, 4], and `made` is flattened into the action.
GRAPHS = {
    "mixes rows": ("s = ReduceSum(x) made = Div(x, s)", {}),
    "reads its own shape": ("s = Shape(x) f = Cast<to=1>(s) t = ReduceSum(f) made = Mul(x, t)", {}),
    "squeezes every axis": ("v = Squeeze(x) made = MatMul(w, v)", {"w": (5, 12)}),
    "broadcasts up": ("u = Unsqueeze(m, a) t = Add(u, w) made = Mul(t, m)", {"a": ints(1), "w": (3, 3, 1)}),
    "attends": ("t = Transpose(m) s = MatMul(m, t) p = Softmax<axis=0>(s) made = MatMul(p, m)", {}),
    "multiplies a matrix": ("made = Gemm<transB=1>(m, w, b)", {"w": (5, 4), "b": (5,)}),
    "adds its input": ("made = Gemm(x, w, x)", {"w": (12, 12)}),
    "reverses": ("made = Slice(m, a, b, c, a)", {"a": ints(-1), "b": ints(-99), "c": ints(1)}),
    "permutes": ("t = Tile(x, r) made = Gather<axis=1>(t, i)", {"r": ints(1, 3), "i": np.arange(36)[::-1].copy()}),
    "splits": ("a, b = Split<axis=1, num_outputs=2>(m) made = Concat<axis=0>(b, w, a)", {"w": (1, 2)}),
    "pads": ("made = Pad(m, p)", {"p": ints(1, 0, 0, 2)}),
    "scatters": ("t = Slice(m, a, b) made = ScatterND(m, i, t)", {"a": ints(0), "b": ints(1), "i": ints([2])}),
    "looks up": ("i = ArgMax<axis=1>(m) made = Gather(w, i)", {"w": (4, 2)}),
    "normalises": ("n = LayerNormalization(m, w) made = ReduceMax<keepdims=0>(n, a)", {"w": (4,), "a": ints(0)}),
    "convolves": ("u = Unsqueeze(m, a) c = Conv(u, w) made = GlobalMaxPool(c)", {"a": ints(0), "w": (2, 3, 2)}),
    "convolves frames": ("u = Unsqueeze(m, a) made = Conv(u, w)", {"a": ints(1), "w": (2, 1, 2)}),
    "encodes a window": (
        "u = Unsqueeze(m, a) made, h = LSTM<hidden_size=2>(u, w, r, b)",
        {"a": ints(1), "w": (1, 8, 4), "r": (1, 8, 2), "b": (1, 16)},
    ),
}
WITHOUT_A_RULE = {
    "sums up": ("made = CumSum(m, a)", {"a": np.array(0)}),
    "reads both ways": (
        'u = Unsqueeze(m, a) made = GRU<hidden_size=2, direction="bidirectional">(u, w, r)',
        {"a": ints(1), "w": (2, 6, 4), "r": (2, 6, 2)},
    ),
}


@pytest.mark.parametrize("name", GRAPHS | WITHOUT_A_RULE)
def test_a_graph_for_one_row_gets_a_free_batch_axis(write, name):
    body, weights = (GRAPHS | WITHOUT_A_RULE)[name]
    body = f"m = Reshape(x, grid) {body} y = Reshape(made, flat)"
    path = write("(float[1,12] x) => (float[1,?] y)", body, grid=ints(3, 4), flat=ints(1, -1), **weights)
    policy, obs = import_policy(path), observations(12)
    assert_acts_like(policy, {"obs": obs}, row_by_row(path, obs, (1, 12)))
    assert ("Scan" in operators(policy)) == (name in WITHOUT_A_RULE)


@pytest.mark.parametrize(
    ("declared", "shape", "opset"),
    [("6", (6,), 9), ("n,6", (1, 6), 11), ("n,m", (1, 6), 13), ("1,1,6", (1, 1, 6), 21), ("8,6", (8, 6), 17)],
)
def test_any_way_to_declare_the_input_gives_the_same_port(write, declared, shape, opset):
    path = write(f"(float[{declared}] x) => (float[{declared[:-1]}3] y)", "y = MatMul(x, w)", opset, w=(6, 3))
    weight, obs = numpy_helper.to_array(onnx.load(path).graph.initializer[0]), observations(6)
    assert_acts_like(import_policy(path), {"obs": obs}, obs @ weight)


class Recurrent(nn.Module):
    def __init__(self, kind, swapped):
        super().__init__()
        self.memory, self.actor, self.swapped = kind(7, 8, 2), scripts.mlp(8, 3), swapped

    def forward(self, obs, *state):
        out, state = self.memory(obs[None], state if len(state) > 1 else state[0])
        state = state if isinstance(state, tuple) else (state,)
        return self.actor(out[0]), *(state[::-1] if self.swapped else state)


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs"),
    [
        (nn.LSTM, ["obs", "h_in", "c_in"], ["actions", "c_out", "h_out"]),
        (nn.LSTM, ["x", "h0", "c0"], ["y", "cell_state_out", "hn"]),
        (nn.LSTM, ["input_0", "input_1", "input_2"], ["Gemm_10", "Concat_11", "Concat_12"]),
        (nn.GRU, ["obs", "state_in"], ["actions", "next_state"]),
    ],
)
def test_recurrent_inputs_and_outputs_become_state(tmp_path, kind, inputs, outputs):
    swapped = outputs[1].startswith("c")
    module, obs = Recurrent(kind, swapped).requires_grad_(False), observations(7)
    example = (torch.zeros(1, 7), *(torch.zeros(2, 1, 8) for _ in inputs[1:]))
    torch.onnx.export(module, example, tmp_path / "p.onnx", input_names=inputs, output_names=outputs, dynamo=False)
    expected = module.actor(module.memory(torch.tensor(obs))[0])
    assert_acts_like(import_policy(tmp_path / "p.onnx"), {"obs": obs}, expected.numpy())


def test_a_match_in_size_alone_is_the_users_to_settle(write):
    signature = "(float[1,6] obs, float[1,3] command) => (float[1,6] actions, float[1,3] velocity)"
    path = write(
        signature, "t = MatMul(obs, w) velocity = Add(t, command) actions = MatMul(velocity, v)", w=(6, 3), v=(3, 6)
    )
    with pytest.raises(InputError, match=r"--memory '.command: velocity.' if it is"):
        import_policy(path)
    assert import_policy(path, options={"memory": {}}).spec().input_names == ["obs.command", "obs.obs"]
    assert import_policy(path, options={"memory": {"command": "velocity"}}).spec().input_names == ["obs", "state"]


def test_nan_weights_are_bad_input(dense):
    model = onnx.load(dense)
    weight = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * np.nan, weight.name))
    onnx.save(model, dense)
    with pytest.raises(InputError, match="NaN weights"):
        import_policy(dense)


def test_the_command_line_takes_the_names_that_exporters_give():
    typed = source_options(["--memory", "{h:0: next_h:0, input.1: 27}", "--input-shapes", "{onnx::Gemm_0: [1, 4]}"])
    assert typed == {"memory": {"h:0": "next_h:0", "input.1": 27}, "input_shapes": {"onnx::Gemm_0": [1, 4]}}


def test_an_unused_output_cannot_fail_the_export(write, tmp_path):
    """Motion-tracking policies also look up a reference pose by the time step."""
    signature = "(float[1,6] obs, float[1,1] time_step) => (float[1,3] actions, float[1,1,2] joint_pos)"
    body = "actions = MatMul(obs, w) i = Cast<to=7>(time_step) joint_pos = Gather(poses, i)"
    exported = export_policy(import_policy(write(signature, body, w=(6, 3), poses=(9, 2))), tmp_path / "out")
    assert exported.bundle.spec.input_names == ["obs.obs", "obs.time_step"]


def test_the_scores_before_an_argmax_are_found_or_given_one(write, dense):
    obs = observations(6)
    scores = row_by_row(dense, obs, (1, 6))
    assert_acts_like(
        import_policy(dense, action_space=spaces.Discrete(n=3, start=-1)), {"obs": obs}, scores.argmax(2) - 1
    )
    path = write(
        "(float[1,6] x) => (int32[1,1] y)", "q = MatMul(x, w) i = ArgMax<axis=1>(q) y = Cast<to=6>(i)", w=(6, 3)
    )
    policy = import_policy(path)
    assert (policy.action_space, policy.spec().scores.shape) == (spaces.Discrete(n=3), (3,))
    assert_acts_like(policy, {"obs": obs}, scores.argmax(2))


def test_whole_number_inputs_need_their_space(write):
    path = write("(int64[n] x) => (float[n,3] y)", "y = Gather(w, x)", w=np.eye(5, 3, dtype=np.float32))
    with pytest.raises(InputError, match="Give observation_space"):
        import_policy(path)
    obs = np.arange(STEPS * ROWS).reshape(STEPS, ROWS) % 5
    assert_acts_like(import_policy(path, observation_space=spaces.Discrete(n=5)), {"obs": obs}, np.eye(5, 3)[obs])


def test_a_sampled_output_is_never_the_action(write):
    signature = "(float[1,6] x) => (float[1,3] actions, float[1,3] {})"
    body = "{0} = MatMul(x, w) noise = RandomNormalLike({0}) actions = Add({0}, noise)"
    with pytest.raises(InputError, match=r"draws random numbers .* --action-output \(centre\)"):
        import_policy(write(signature.format("centre"), body.format("centre"), w=(6, 3)))
    name = "deterministic_continuous_actions"
    assert operators(import_policy(write(signature.format(name), body.format(name), w=(6, 3)))) <= {
        "MatMul",
        "Gemm",
        "Identity",
    }


def test_metadata_is_kept_and_the_bytes_repeat(dense, tmp_path):
    model = onnx.load(dense)
    onnx.helper.set_model_props(model, {"joint_names": "hüfte,knie"})
    onnx.save(model, dense)
    export_policy(import_policy(dense), tmp_path / "out")
    saved = tmp_path / "out/policy.onnx"
    assert {x.key: x.value for x in onnx.load(saved).metadata_props}["joint_names"] == "hüfte,knie"
    assert convert(import_policy(dense))["onnx"] == saved.read_bytes()


def with_external_weights(path, folder, **fields):
    model = onnx.load(path)
    (weight,) = model.graph.initializer
    folder.mkdir()
    (folder / "w.data").write_bytes(b"pad" + weight.raw_data)
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ({"location": "w.data", "offset": 3} | fields).items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "p.onnx").write_bytes(model.SerializeToString())
    return folder / "p.onnx"


def test_external_weights_move_inside(dense, tmp_path):
    policy, obs = import_policy(with_external_weights(dense, tmp_path / "run")), observations(6)
    assert list(policy.source.files) == ["p.onnx", "w.data"]
    (tmp_path / "run/w.data").unlink()
    assert_acts_like(policy, {"obs": obs}, row_by_row(dense, obs, (1, 6)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "../other.data"}, "outside its folder"),
        ({"location": "{tmp}/other.data"}, "outside its folder"),
        ({"location": "link"}, "outside its folder"),
        ({"location": "gone.data"}, "which is missing"),
        ({"location": "pipe"}, "which is missing"),
        ({"length": 1 << 40}, "too few for the weights"),
        ({"offset": -1}, "too few for the weights"),
        ({"offset": "x"}, "damaged"),
    ],
)
def test_external_weights_come_only_from_files_in_the_folder(dense, tmp_path, fields, message):
    fields = {key: str(value).format(tmp=tmp_path) for key, value in fields.items()}
    path = with_external_weights(dense, tmp_path / "run", **fields)
    (tmp_path / "other.data").write_bytes((tmp_path / "run/w.data").read_bytes())
    (tmp_path / "run/link").symlink_to(tmp_path / "other.data")
    os.mkfifo(tmp_path / "run/pipe")
    with pytest.raises(InputError, match=message):
        import_policy(path)


def test_damaged_files_import_or_are_bad_input(dense):
    whole, random, refused = dense.read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        data = bytearray(whole[: random.integers(2, 4 * len(whole))])
        data[random.integers(1, len(data))] = random.integers(256)
        dense.write_bytes(data)
        try:
            import_policy(dense)
        except InputError:
            refused += 1
    assert 100 < refused < 300


def test_opening_an_onnx_file_needs_no_torch(dense):
    code = (
        "import sys, pathlib; from policyport.importers.foreign import open_program as o; o(pathlib.Path(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", dense], check=True)
