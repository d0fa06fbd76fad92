"""`policyport compile`: its object files run in C programs, on this machine and on an emulated Arm."""

import ctypes
import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from policyport.api.compile import compile_bundle
from policyport.cli.main import main
from policyport.contract import spaces
from policyport.contract.errors import CheckFailed, InputError
from policyport.contract.tolerance import Expected, rounding_bound
from policyport.contract.vectors import Vectors, dump_vectors
from policyport.native.target import LEVELS, host_target
from tests.native.graphs import Graph, compiled, in_float64, numbered, reference
from tests.native.random_graphs import RandomGraph
from tests.native.test_act import every_port
from tests.parity.policies import POLICIES

REPLAY = Path(__file__).parents[2] / "export/c/replay.c"
STRICT = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror"]


def needs(*programs, when=True):
    present = when and sys.platform == "linux" and all(map(shutil.which, programs))
    return pytest.mark.skipif(not present, reason=f"needs {' and '.join(programs)}, and a processor that runs the code")


def x86(level):
    runs = platform.machine() == "x86_64" and LEVELS["x86_64"][level].lanes <= host_target().unit.lanes
    return pytest.param(("x86_64-linux-gnu", level, ["cc"], []), id=level, marks=needs("cc", when=runs))


ARM = ("aarch64-linux-gnu", None, ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])
SYSTEMS = [*map(x86, LEVELS["x86_64"]), pytest.param(ARM, id="aarch64", marks=needs(ARM[2][0], *ARM[3]))]
HOST = (None, None, ["cc"], [])


def replayed(source, vectors, folder, system=HOST):
    triple, level, cc, emulator = system
    result = compile_bundle(source, folder, triple=triple, cpu=level)
    subprocess.run([*cc, *STRICT, f"-I{folder}", REPLAY, result.object_file, "-o", folder / "replay"], check=True)
    return subprocess.run([*emulator, folder / "replay", vectors], capture_output=True, text=True)


def saved(graph, model, folder):
    """The model's file, and its float64 answers as recorded steps."""
    inputs, spec = graph.feeds(4), compiled(model).spec
    exact, rounded = in_float64(model, inputs), reference(model, inputs)
    bounds = {name: np.full(y.shape, rounding_bound(y, rounded[name])) for name, y in exact.items()}
    vectors = Vectors(Expected(inputs, exact, bounds, np.zeros(4, bool)), np.ones((2, 2), bool))
    (folder / "vectors.npz").write_bytes(dump_vectors(vectors, spec))
    (folder / "model.onnx").write_bytes(model)
    return folder / "model.onnx", folder / "vectors.npz"


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("name", POLICIES)
def test_the_c_program_reproduces_the_recorded_steps(bundle_of, tmp_path, name, system):
    path = bundle_of(name).path
    run = replayed(path, path / "vectors.npz", tmp_path, system)
    assert (run.returncode, run.stdout[:7]) == (0, "passed:"), run


@pytest.mark.parametrize("system", SYSTEMS[-1:])
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 60))])
def test_random_graphs_match_float64_on_arm(tmp_path, seed, system):
    graph = RandomGraph(seed)
    run = replayed(*saved(graph, graph.step(**numbered(graph.results)), tmp_path), tmp_path, system)
    assert run.returncode == 0, run


@needs("cc")
def test_the_c_program_notices_wrong_answers_and_wrong_files(bundle_of, tmp_path):
    path = bundle_of("clipped").path
    data = (path / "vectors.npz").read_bytes()
    scores = np.load(path / "vectors.npz")["scores"]
    (tmp_path / "changed.npz").write_bytes(data.replace(scores.tobytes(), (scores * np.float32(1.001)).tobytes()))
    (tmp_path / "cut.npz").write_bytes(data[: len(data) // 2])
    run = replayed(path, tmp_path / "changed.npz", tmp_path)
    assert run.returncode == 1 and "scores[" in run.stdout
    for other in (tmp_path / "cut.npz", tmp_path / "absent.npz", bundle_of("goal_gru").path / "vectors.npz"):
        assert subprocess.run([tmp_path / "replay", other], capture_output=True).returncode == 2


@needs("nm")
@pytest.mark.parametrize("triple", ["x86_64-linux-gnu", "aarch64-linux-gnu", "aarch64-none-elf"])
def test_an_object_file_needs_no_symbol_and_exports_one(bundle_of, tmp_path, triple):
    result = compile_bundle(bundle_of("masked_lstm").path, tmp_path, triple=triple, name="walk")
    symbols = subprocess.check_output(["nm", "--extern-only", result.object_file], text=True)
    assert symbols.split()[1:] == ["T", "walk_step"]


@needs("cc")
def test_a_refused_step_changes_no_output_and_state_may_be_updated_in_place(tmp_path):
    graph, model = every_port()
    (tmp_path / "model.onnx").write_bytes(model)
    result = compile_bundle(tmp_path / "model.onnx", tmp_path)
    subprocess.run(["cc", "-shared", result.object_file, "-o", tmp_path / "policy.so"], check=True)
    function, good = ctypes.CDLL(str(tmp_path / "policy.so")).policy_step, graph.feeds(1)
    good["mask"][:] = True

    def step(name=None, value=None):
        inputs, action = {port: array.copy() for port, array in good.items()}, np.full((1, 3), 7, np.float32)
        if name:
            inputs[name].flat[-3:] = value
        arrays = [np.zeros(result.workspace_bytes, np.uint8), *inputs.values(), action, inputs["state"]]
        return function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays)), action, inputs["state"]

    status, *outputs = step()
    assert status == 0
    for found, expected in zip(outputs, reference(model, good).values(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    faults = [("obs.position", np.nan), ("obs.height", np.inf), ("reward", np.nan), ("obs.cell", 3), ("mask", False)]
    for name, value, expected in [*((*fault, 1) for fault in faults), ("obs.position", 1e30, 2)]:
        status, action, state = step(name, value)
        assert status == expected and (action == 7).all() and (state == good["state"]).all()


@needs("cc", "c++")
def test_names_stay_text_in_the_header(tmp_path):
    graph, keys = Graph(), sorted(["*/ x", '"); exit(1); ("', "a b", "A-B", "int", "größe", "??=\\\n#error", "{0}"])
    joined = graph.Concat(*(graph.input(f"obs.{key}", 1) for key in keys), axis=1)
    space = spaces.Dict(spaces=dict.fromkeys(keys, spaces.Box(shape=(1,))))
    action = graph.linear(graph.Cast(joined, to=TensorProto.FLOAT), len(keys), 2)
    model, vectors = saved(graph, graph.step({"observation_space": space}, action=action), tmp_path)
    run = replayed(model.rename(tmp_path / '"*\\ %n\n#error.onnx'), vectors, tmp_path)
    assert run.returncode == 0, run
    subprocess.run(["c++", "-fsyntax-only", "-Werror", "-x", "c++", tmp_path / "policy.h"], check=True)


def test_miscompiled_code_is_not_written(bundle_of, tmp_path, request):
    path = bundle_of("clipped").path
    request.getfixturevalue("miscompile")
    with pytest.raises(CheckFailed, match="should be"):
        compile_bundle(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"triple": "riscv64-linux-gnu"}, "such as x86_64-linux-gnu"),
        ({"triple": "x86_64-linux-gnux32"}, "64-bit"),
        ({"triple": "aarch64-linux-gnu */"}, "Cannot compile"),
        ({"triple": "aarch64-linux-gnu", "cpu": "x86-64-v3"}, "one of: generic"),
        ({"name": "../policy"}, "C identifier"),
    ],
)
def test_a_bad_option_is_named(bundle_of, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        compile_bundle(bundle_of("clipped").path, tmp_path, **options)


@pytest.mark.parametrize(
    ("triple", "magic"),
    [
        ("AArch64-Linux-GNU", b"\x7fELF"),
        ("arm64-apple-darwin", b"\xcf\xfa\xed\xfe"),
        ("x86_64-pc-windows-msvc", b"d\x86"),
    ],
)
def test_the_command_writes_the_systems_own_format(bundle_of, tmp_path, capsys, triple, magic):
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(bundle_of("clipped").path), "-o", str(tmp_path), "--triple", triple, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["checked"] and Path(result["object_file"]).read_bytes().startswith(magic)
