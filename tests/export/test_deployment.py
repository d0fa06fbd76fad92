"""Real runtimes run our files, through the programs under export/. `make test-targets` installs and builds them."""

from functools import cache, partial

import onnx
import onnx_ir as ir
import pytest

import policyport
from policyport.export.onnx import fitted
from policyport.export.targets import validate
from policyport.models.build import example_policy
from policyport.models.catalogue import FAMILIES
from tests.export.deployed import DAMAGES, ROOT, mixed_ports, replay
from tests.parity.policies import POLICIES

BUILT = ROOT / "build/targets"
OLD_PYTHON = BUILT / "tools/bin/python"
PUBLISHED = ROOT.parent / "shared/policies"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not OLD_PYTHON.exists(), reason="run `make test-targets`")]


def in_old_runtime(version):
    return partial(replay, [OLD_PYTHON, ROOT / "export/python/replay.py"], PYTHONPATH=f"{BUILT}/onnxruntime-{version}")


# Each program, and the target of the files that it gets.
PROGRAMS = {
    "onnxruntime 1.16.3": (in_old_runtime("1.16.3"), None),
    "C++ with ONNX Runtime": (partial(replay, [BUILT / "cpp/replay_onnxruntime"]), None),
    "C++ with LibTorch": (partial(replay, [BUILT / "cpp/replay_libtorch"]), None),
    "Chromium": (partial(replay, ["node", ROOT / "export/web/headless.js"]), None),
    "onnxruntime 1.11.1": (in_old_runtime("1.11.1"), "onnxruntime-1.11"),
}


def with_every_port(name):
    policy = example_policy(name)
    options = policy.options.model_copy(update={"sample": True, "outputs": policy.network.extra_outputs()})
    return policy.with_options(options.model_copy(update={"mask": bool(policy.spec().choices)}))


SOURCES = {
    **{name: partial(example_policy, name) for name in FAMILIES},
    **{f"{name}+ports": partial(with_every_port, name) for name in ("categorical_lstm", "option_critic", "mpdqn")},
    **POLICIES,
    "mixed_ports": partial(mixed_ports, sample=True, mask=True),
    **{
        name: partial(policyport.import_policy, PUBLISHED / name)
        for name in ("sb3-ppo-halfcheetah", "sb3-tqc-fetchreach", "sb3-recurrentppo-plume", "torchscript-unitree-g1")
        if PUBLISHED.is_dir()
    },
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    root = tmp_path_factory.mktemp("bundles")

    @cache
    def export(name, target):
        return policyport.export_policy(SOURCES[name](), root / str(target) / name, target=target).bundle.path

    return export


@pytest.mark.parametrize("version", ["1.11.1", "1.16.3"])
def test_the_old_runtimes_are_the_ones_named(version):
    code = "import importlib.util, onnxruntime; print(onnxruntime.__version__, importlib.util.find_spec('policyport'))"
    result = replay([OLD_PYTHON, "-c", code], [], PYTHONPATH=f"{BUILT}/onnxruntime-{version}")
    assert result.stdout.split() == [version, "None"]


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_policy_replays(program, bundle):
    run, target = PROGRAMS[program]
    result = run([bundle(name, target) for name in SOURCES])
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(": passed") == len(SOURCES)


@pytest.mark.parametrize(("damage", "status", "words"), DAMAGES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_damaged_bundle_fails(program, damage, status, words, bundle, tmp_path):
    run, target = PROGRAMS[program]
    result = run([damage(bundle("goal_gru", target), tmp_path / "damaged")])
    assert result.returncode == status
    assert words in result.stdout + result.stderr


def test_the_default_file_needs_the_target_for_onnxruntime_1_11(bundle):
    result = in_old_runtime("1.11.1")([bundle("goal_gru", None)])
    assert result.returncode == 2
    assert "opset" in result.stderr.lower()


@pytest.mark.parametrize("target", ["unity", "tensorrt", "web"])
def test_every_family_is_within_the_documented_limits(target, bundle):
    for name in FAMILIES:
        model = fitted(ir.load(bundle(name, None) / "policy.onnx"), validate(None, target), target)
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
