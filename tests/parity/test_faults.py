import io
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnxruntime import InferenceSession

from policyport import check_bundle
from policyport.export.program import Positional, example_tensors
from policyport.export.pt2 import to_pt2
from tests.parity.faults import FAULTS, Edited
from tests.parity.planting import doctored, edited_onnx, model_files, verdicts_on
from tests.parity.policies import POLICIES

# `make prove-check` plants each fault in every policy that can have it. The rest are planted in "clipped".
HOSTS = {
    "goal_gru": ("no action rescale", "two Dict inputs swapped", "memory frozen", "GRU's linear_before_reset flipped"),
    "masked_lstm": (
        "h and c swapped",
        "a reset that leaks between rows",
        "argmax over the whole batch",
        "mask ignored",
    ),
    "pixels": ("image channels reordered",),
}


# The native compiler refuses a graph that draws numbers, fixes its batch or mixes its rows.
NOT_COMPILED = (
    "sampling left on",
    "batch size baked in",
    "a reset that leaks between rows",
    "argmax over the whole batch",
)


@pytest.mark.parametrize("title", FAULTS)
def test_a_planted_fault_fails_in_every_format_and_is_named(title, bundle_of, tmp_path):
    host = next((name for name, titles in HOSTS.items() if title in titles), "clipped")
    verdicts = verdicts_on(FAULTS[title], POLICIES[host](), bundle_of(host), tmp_path)

    assert verdicts.keys() >= {"onnx", "torchscript", "pt2", "replay", "audit onnx", "audit torchscript"}
    assert "native" in verdicts or title in NOT_COMPILED
    assert {way: verdict.status for way, verdict in verdicts.items()} == dict.fromkeys(verdicts, "failed")
    for way in ("onnx", "torchscript", "audit onnx"):
        (cause,) = verdicts[way].likely_causes
        assert FAULTS[title].cause in cause


def test_memory_mixed_between_rows_is_not_blamed_on_the_argmax(bundle_of, tmp_path):
    policy = POLICIES["masked_lstm"]().deployed()
    step = Edited(policy.step, after=lambda _, made: {"next_state": made["next_state"].flip(0)})
    copy = doctored(bundle_of("masked_lstm"), tmp_path / "copy", model_files(step, policy.spec()))
    (cause,) = check_bundle(copy, backends="onnx", failures=tmp_path).verdicts[0].likely_causes
    assert cause.startswith("the rows of a batch are mixed")


def scale(index, factor):
    def edit(model):
        tensor = model.graph.initializer[index]
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * factor, tensor.name))

    return edit


@pytest.mark.parametrize("name", POLICIES)
def test_any_onnx_weight_off_by_one_percent_fails(name, bundle_of, tmp_path):
    bundle = bundle_of(name)
    tensors = onnx.load(bundle / "policy.onnx").graph.initializer
    weights = [i for i, tensor in enumerate(tensors) if tensor.data_type == tensor.FLOAT and np.prod(tensor.dims) > 2]
    assert len(weights) >= 6
    for index in weights:
        edited = edited_onnx(bundle, scale(index, np.float32(1.01)))
        copy = doctored(bundle, tmp_path / str(index), {"policy.onnx": edited})
        report = check_bundle(copy, backends="onnx", replay=copy / "vectors.npz", failures=tmp_path)
        assert report.status == "failed", tensors[index].name


def test_an_edited_torchscript_constant_fails(bundle_of, check, tmp_path):
    bundle, edited = bundle_of("masked_lstm"), io.BytesIO()
    with zipfile.ZipFile(bundle / "policy.pt") as reader, zipfile.ZipFile(edited, "w") as writer:
        largest = max((x for x in reader.infolist() if "/constants/" in x.filename), key=lambda x: x.file_size)
        for member in reader.infolist():
            data = reader.read(member)
            if member is largest:
                data = (np.frombuffer(data, np.float32) * np.float32(1.01)).tobytes()
            writer.writestr(member.filename, data)
    copy = doctored(bundle, tmp_path / "copy", {"policy.pt": edited.getvalue()})

    assert check(copy, "--backend", "torchscript")[0] == 1
    assert check(copy / "policy.pt", "--against", bundle)[0] == 1
    assert check(copy, "--backend", "onnx")[0] == 0


def test_edited_eager_weights_are_told_from_edited_files(bundle_of, tmp_path):
    bundle = bundle_of("clipped")
    weights = safetensors.numpy.load_file(bundle / "weights.safetensors")
    weights["step.network.scores.weight"] *= 1.01
    copy = doctored(bundle, tmp_path / "copy", {"weights.safetensors": safetensors.numpy.save(weights)})

    report = check_bundle(copy, backends="eager,onnx", failures=tmp_path)
    assert report.verdict("eager").failure.case == "vectors.npz"
    assert "the reference itself is wrong" in report.notes[0]
    assert check_bundle(copy, backends="onnx", replay=copy / "vectors.npz").passed


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt", "policy.json", "weights.safetensors"])
def test_a_file_that_does_not_load_fails(name, bundle_of, check, tmp_path):
    bundle = bundle_of("clipped")
    status, out, _ = check(doctored(bundle, tmp_path / "copy", {name: (bundle / name).read_bytes()[:-40]}))
    assert status == 1
    assert "it does not load" in out


def test_a_declared_batch_size_fails_in_our_own_files(bundle_of, check, tmp_path):
    """Neither graph depends on the size, but their runtimes refuse any other."""

    def fix_batch(model):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1

    bundle, policy = bundle_of("clipped"), POLICIES["clipped"]().deployed()
    spec = policy.spec()
    program = torch.export.export(Positional(policy.step, ["obs"], ["action", "scores"]), example_tensors(spec))
    files = {"policy.onnx": edited_onnx(bundle, fix_batch), "policy.pt2": to_pt2(program, spec)}
    copy = doctored(bundle, tmp_path / "copy", files)

    for arguments in ([copy / "policy.onnx", "--against", bundle], [copy, "--backend", "pt2"], [copy]):
        status, out, _ = check(*arguments)
        assert (status, "batch size is baked in" in out) == (1, True)


def test_a_file_that_declares_other_bounds_fails(bundle_of, tmp_path):
    def widen(model):
        model.metadata_props[0].value = model.metadata_props[0].value.replace('"high":1.0', '"high":2.0')

    bundle = bundle_of("clipped")
    copy = doctored(bundle, tmp_path / "copy", {"policy.onnx": edited_onnx(bundle, widen)})
    assert "declares other action_space" in check_bundle(copy, backends="onnx").verdicts[0].reason


def test_a_failure_names_its_place_and_its_saved_input_reproduces_it(bundle_of, tmp_path):
    def swap_activation(model):
        [node for node in model.graph.node if node.op_type == "Tanh"][-1].op_type = "Softsign"

    bundle = bundle_of("goal_gru")
    copy = doctored(bundle, tmp_path / "copy", {"policy.onnx": edited_onnx(bundle, swap_activation)})
    failure = check_bundle(copy, backends="onnx", failures=tmp_path / "failures").verdicts[0].failure

    assert (failure.output, failure.case, failure.step, failure.row) == ("action", "typical inputs", 0, 0)
    saved = np.load(failure.reproducer)
    inputs = {name: saved[name][0] for name in ("obs.goal", "obs.position", "state")}
    action = InferenceSession(copy / "policy.onnx", providers=["CPUExecutionProvider"]).run(["action"], inputs)[0]
    assert abs(action - saved["action"][0])[0, failure.element] == pytest.approx(failure.error, rel=1e-4)
    assert failure.error > 1000 * failure.bound
    assert not check_bundle(copy, backends="onnx", replay=failure.reproducer, failures=tmp_path).passed
    assert check_bundle(bundle, backends="onnx", replay=failure.reproducer).passed
