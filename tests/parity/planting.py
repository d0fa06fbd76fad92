"""Putting a faulty step into a copy of a bundle, and checking that copy in every way that a user can."""

import io
import json
import shutil
import warnings
import zipfile
from contextlib import suppress

import numpy as np
import onnx
import torch

from policyport import check_bundle
from policyport.contract.bundle import file_sha256
from policyport.contract.errors import BackendUnavailable
from policyport.contract.ports import SPEC_KEY
from policyport.export.onnx import finish, from_program
from policyport.export.program import Positional, capture, example_tensors
from policyport.export.pt2 import to_pt2
from policyport.export.torchscript import to_torchscript
from policyport.models.step.blueprint import NotRebuildable, dump_policy
from policyport.models.step.policy import Policy
from tests.parity.faults import BAKED_ROWS, Baked


def doctored(bundle, folder, files):
    """A copy of the bundle with other files, and hashes that match them."""
    shutil.copytree(bundle, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    for name, data in files.items():
        (folder / name).write_bytes(data)
        manifest["files"][name] = file_sha256(folder / name)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def edited_onnx(bundle, edit):
    model = onnx.load(bundle / "policy.onnx")
    edit(model)
    return model.SerializeToString()


def anonymous(path):
    """The same model file without our description of its ports, as another tool would have written it."""
    other = path.with_stem("anonymous")
    if path.suffix == ".onnx":
        other.write_bytes(edited_onnx(path.parent, lambda model: model.ClearField("metadata_props")))
        return other
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as reader, zipfile.ZipFile(other, "w") as writer:
        for name in (name for name in reader.namelist() if not name.endswith(SPEC_KEY)):
            writer.writestr(name, reader.read(name))
    return other


def model_files(step, spec):
    if isinstance(step, Baked):
        results = spec.output_names + ["scores"] * bool(spec.scores)
        program = torch.export.export(Positional(step, spec.input_names, results), example_tensors(spec))
        model = _with_baked_reshape(finish(from_program(capture(step.step, spec)), spec), spec.inputs[0])
    else:
        program = capture(step, spec)
        model = finish(from_program(program), spec)
    files = {"policy.onnx": model, "policy.pt2": to_pt2(program, spec)}
    with warnings.catch_warnings(action="ignore"):
        return files | {"policy.pt": to_torchscript(_Unscriptable(step), spec, may_trace=True)}


def _with_baked_reshape(data, port):
    """What `x.view(len(x), ...)` leaves in a file that still declares a free batch axis."""
    model = onnx.load_from_string(data)
    for node in model.graph.node:
        node.input[:] = ["baked" if name == port.name else name for name in node.input]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([BAKED_ROWS, *port.shape]), "baked_shape"))
    model.graph.node.insert(0, onnx.helper.make_node("Reshape", [port.name, "baked_shape"], ["baked"]))
    model.graph.ClearField("value_info")
    return model.SerializeToString()


class _Unscriptable(torch.nn.Module):
    """Makes the exporter trace: scripting would miss hooks, and reuse code compiled for the sound policy."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, *ports):
        return self.step(*ports)


def eager_files(faulty, sound):
    """None if the fault is in code, which a bundle's description of its policy cannot hold."""
    try:
        description, weights = dump_policy(faulty) if isinstance(faulty, Policy) else dump_policy(sound)
    except NotRebuildable:
        return None
    is_same = (description, weights) == dump_policy(sound)
    return None if is_same else {"policy.json": description, "weights.safetensors": weights}


def changed_outputs(step, policy):
    """The results that a fault moves by over 0.01% of their largest value, on inputs that are not the check's."""
    if isinstance(step, Baked):
        return set(policy.output_names())
    spec, random, changed = policy.spec(), np.random.default_rng(2024), set()
    rows = 4 if any(port.size > 2048 for port in spec.inputs) else 64
    state = {"state": torch.zeros(rows, spec.input("state").size)} if spec.state else {}
    for spread in (1, 1, 0.3, 1, 3, 1, 10, 30):
        ports = {port.name: torch.from_numpy(_random_input(port, policy, rows, spread, random)) for port in spec.inputs}
        right, wrong = policy(ports | state), step(ports | state)
        for name in {*spec.output_names, "scores"} & right.keys():
            if (wrong[name] - right[name]).abs().max() > 1e-4 * right[name].abs().max().clamp(min=1):
                changed.add(name)
        state = state and {"state": right["next_state"] * (torch.arange(rows) > 0)[:, None]}
    return changed


def _random_input(port, policy, rows, spread, random):
    shape = (rows, *port.shape)
    if port.dtype == "bool":
        return (random.random(shape) < 0.5) | (np.arange(port.size) == port.size - 1)
    if port.dtype in ("uint8", "int64"):
        return random.integers(256 if port.dtype == "uint8" else 2, size=shape).astype(port.dtype)
    mean, std, _ = policy.statistics().get(port.name, (0, 1, None))
    return (mean + std * spread * random.standard_normal((rows, port.size))).reshape(shape).astype(port.dtype)


def verdicts_on(fault, policy, bundle, folder):
    """By way of checking, the verdict on this fault. Empty if it cannot occur in the policy, or changes nothing."""
    policy = policy.deployed()
    faulty = fault.plant(policy.deployed())
    step = faulty.step if isinstance(faulty, Policy) else faulty
    if not (changed := step and changed_outputs(step, policy)):
        return {}
    copy, options = doctored(bundle, folder / "files", model_files(step, policy.spec())), {"failures": folder}
    verdicts = {x.backend: x for x in check_bundle(copy, backends="torchscript,pt2,onnx", **options).verdicts}
    with suppress(BackendUnavailable):  # It refuses random numbers, fixed shapes and mixed rows.
        verdicts["native"] = check_bundle(copy, backends="native", **options).verdicts[0]
    if files := eager_files(faulty, policy):
        rebuilt = doctored(bundle, folder / "weights", files)
        verdicts["eager"] = check_bundle(rebuilt, backends="eager", **options).verdicts[0]
    verdicts["replay"] = check_bundle(copy, backends="onnx", replay=copy / "vectors.npz", **options).verdicts[0]
    if changed - {"scores"}:
        for name, file in (("audit onnx", "policy.onnx"), ("audit torchscript", "policy.pt")):
            verdicts[name] = check_bundle(anonymous(copy / file), against=policy, **options).verdicts[0]
    return verdicts
