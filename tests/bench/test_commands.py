"""`bench` and `suite` on real policies. No speed is asserted."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import policyport
from policyport.bench.inputs import act_arguments, varied_inputs
from policyport.bench.reading import load_results
from policyport.contract.bundle import sha256
from policyport.runtime.agent import Agent
from policyport.runtime.eager import EagerRunner
from policyport.runtime.runner import Placement
from tests.bench.command import run
from tests.parity import policies

BRIEFLY = ("--quick", "--processes", "1", "--seconds", "0.01")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return policyport.export_policy(policies.masked_lstm(), tmp_path_factory.mktemp("bundle")).bundle.path


def without_torch_files(bundle, folder):
    """As a deployment keeps it. Its check then needs no torch, which keeps these tests short."""
    return shutil.copytree(bundle, folder, ignore=shutil.ignore_patterns("*.pt", "*.pt2", "*.safetensors"))


def test_bench_checks_then_times_every_backend_but_pt2(bundle, tmp_path):
    outcome = run("bench", bundle, *BRIEFLY, "--json", "-o", tmp_path / "r.json")
    saved = json.loads((tmp_path / "r.json").read_text())
    assert outcome.status == 0
    assert json.loads(outcome.out) == saved
    assert (saved["format_version"], saved["complete"], saved["machine"]["cores"] > 0) == (1, True, True)
    rows = {row["backend"]: row for row in saved["rows"]}
    assert "not run" in rows.pop("pt2")["reason"]
    assert set(rows) == {entry["backend"] for entry in saved["parity"]} == {"eager", "torchscript", "onnx", "native"}
    for row in rows.values():
        assert (row["policy"], row["status"], row["checked"]) == ("masked_lstm", "ok", True)
        assert (row["device"], row["batch"], row["threads"]) == ("cpu", 1, 1)
        assert min(row["p50_us"], row["throughput_per_s"], row["load_ms"]) > 0
    assert rows["onnx"]["file_bytes"] == (bundle / "policy.onnx").stat().st_size
    assert rows["onnx"]["provider"] == "CPUExecutionProvider"
    assert str(tmp_path.parent) not in outcome.out


def test_a_sweep_has_a_row_for_each_case_and_tells_namesakes_apart(bundle, tmp_path):
    copies = [without_torch_files(bundle, tmp_path / seed / "out") for seed in ("seed1", "seed2")]
    options = ("--backend", "ONNX,torchscript", "--batch", "3, 1", "--threads", "1", "--threads", "2", "--jobs", "2")
    assert run("bench", *copies, copies[0], *BRIEFLY, *options, "-o", tmp_path / "r.json").status == 0
    rows = load_results(tmp_path / "r.json").rows
    assert {(row.policy, row.batch, row.threads) for row in rows if row.status == "ok"} == {
        (f"masked_lstm ({seed})", batch, threads)
        for seed in ("seed1", "seed2")
        for batch in (1, 3)
        for threads in (1, 2)
    }
    assert {row.reason for row in rows if row.backend == "torchscript"} == {"policy.pt is missing from the bundle."}


def test_a_file_that_fails_its_check_is_not_timed(bundle, tmp_path):
    folder = without_torch_files(bundle, tmp_path / "wrong")
    model, manifest = onnx.load(folder / "policy.onnx"), json.loads((folder / "manifest.json").read_text())
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = (numpy_helper.to_array(weight) * np.float32(1.1)).tobytes()
    onnx.save(model, folder / "policy.onnx")
    refused = run("bench", folder, *BRIEFLY)
    assert (refused.status, "hash" in refused.err) == (2, True)

    manifest["files"]["policy.onnx"] = sha256(model.SerializeToString())
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert run("bench", folder, *BRIEFLY, "--backend", "onnx", "-o", tmp_path / "r.json").status == 1
    results = load_results(tmp_path / "r.json")
    assert [(row.status, row.p50_us, "check" in row.reason) for row in results.rows] == [("failed", None, True)]
    assert not results.parity[0].passed


def test_files_with_nothing_to_compare_with_are_marked_unchecked(bundle, tmp_path):
    shutil.copy(bundle / "policy.onnx", tmp_path / "lone.onnx")
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 3])] for name in ("obs", "actions")]
    weight = numpy_helper.from_array(np.eye(3, dtype=np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["obs", "w"], ["actions"])], "g", *ports, [weight])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "other.onnx"
    )
    files = (tmp_path / "lone.onnx", tmp_path / "other.onnx", bundle / "policy.onnx")
    outcome = run("bench", *files, *BRIEFLY, "--backend", "onnx", "--batch", "2", "-o", tmp_path / "r.json")
    found = [(row.policy, row.status, row.checked) for row in load_results(tmp_path / "r.json").rows]
    assert found == [("lone", "ok", False), ("other", "ok", False), ("masked_lstm", "ok", True)]
    assert "Unchecked" in outcome.out


def test_a_gpu_that_is_not_there_gives_skipped_rows_and_never_a_figure(bundle, tmp_path):
    folder = without_torch_files(bundle, tmp_path / "bundle")
    assert run("bench", folder, *BRIEFLY, "--device", "cuda:99", "-o", tmp_path / "r.json").status == 0
    rows = load_results(tmp_path / "r.json").rows
    assert {"onnx", "cudagraph"} <= {row.backend for row in rows}
    assert all(row.status == "skipped" and row.reason and row.p50_us is None for row in rows)


def test_suite_goes_on_past_a_source_that_fails(tmp_path):
    (tmp_path / "broken.zip").write_bytes(b"PK\x03\x04 cut short")
    outcome = run("suite", tmp_path / "broken.zip", "mlp_scorer", *BRIEFLY, "-o", tmp_path / "out")
    assert outcome.status == 1
    broken, *rows = load_results(tmp_path / "out").rows
    assert (broken.policy, broken.status, "broken.zip" in broken.reason) == ("broken.zip", "failed", True)
    assert {(row.policy, row.backend, row.status, row.checked) for row in rows} == {
        ("mlp_scorer", backend, "ok", True) for backend in ("eager", "torchscript", "pt2", "onnx", "native")
    }
    assert [path.name for path in (tmp_path / "out" / "bundles").iterdir()] == ["mlp_scorer"]
    assert "mlp_scorer" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_rows(bundle, tmp_path, stop):
    folder = without_torch_files(bundle, tmp_path / "bundle")
    command = [sys.executable, "-m", "policyport", "bench", folder, "--quick", "--backend", "onnx"]
    options = ["--processes", "100", "-o", tmp_path / "r.json"]
    with subprocess.Popen(
        [*command, *options],
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        # A shell's background job ignores Ctrl-C, and so would a child of these tests.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if "pass 2/" in line)
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    results = load_results(tmp_path / "r.json")
    assert (process.returncode, results.complete, results.rows[0].status) == (130, False, "ok")


def test_the_time_limit_stops_a_run_with_its_rows(bundle, tmp_path):
    folder = without_torch_files(bundle, tmp_path / "bundle")
    outcome = run("bench", folder, "--quick", "--backend", "onnx", "--processes", "100", "--time-limit", "1", "--json")
    results = json.loads(outcome.out)
    assert (outcome.status, results["complete"], results["rows"][0]["status"]) == (0, False, "ok")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--batch 0", "batch size is 0"),
        ("--batch 4097", "1 to 4096"),
        ("--batch 1.5", "whole numbers"),
        ("--batch ,", "empty"),
        ("--rate 0", "rate"),
        ("--rate -50", "rate"),
        ("--rate nan", "rate"),
        ("--threads 0", "threads"),
        ("--device tpu", "Unknown device"),
        ("--backend onxx", "Unknown backend"),
        ("--seconds inf", "seconds"),
        ("--tf32", "GPU"),
    ],
)
def test_options_that_make_no_sense_exit_2(bundle, tmp_path, options, cause):
    outcome = run("bench", bundle, *options.split(), "-o", tmp_path / "r.json")
    assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "r.json").exists()


def test_results_need_somewhere_harmless_to_go(bundle):
    for output in (bundle, bundle / "manifest.json", bundle / "policy.onnx", bundle / "policy.onnx" / "r.json"):
        assert run("bench", bundle, "-o", output).status == 2


def test_a_missing_source_stops_a_suite_before_any_export(tmp_path):
    outcome = run("suite", "c51", tmp_path / "nowhere.zip", "-o", tmp_path / "out")
    assert (outcome.status, "nowhere.zip" in outcome.err) == (2, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("batch", [1, 5, 4096])
@pytest.mark.parametrize("build", [policies.clipped, policies.goal_gru, policies.masked_lstm, policies.pixels])
def test_timed_inputs_vary_and_suit_the_agent(build, batch):
    agent = Agent(EagerRunner(build(), Placement()))
    first, second, *_ = varied_inputs(agent.spec, batch)
    assert not np.array_equal(*(ports[agent.spec.input_names[0]] for ports in (first, second)))
    action = agent.act(*act_arguments(agent.spec, first))
    assert action.shape == (batch,) * (batch > 1) + agent.spec.outputs[0].shape
