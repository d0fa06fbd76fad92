"""Bundles for the programs under export/, and damaged copies that those programs must fail."""

import io
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from torch import nn

from policyport.contract import spaces
from policyport.models.blocks.layers import Normalizer, OneHot
from tests.parity.policies import chain

ROOT = Path(__file__).parents[2]


def mixed_ports(**options):
    """A float64 and an integer observation, memory, several choices, and operators that old opsets lack."""
    observations = spaces.Dict(spaces={"joints": spaces.Box(shape=(3,), dtype="float64"), "mode": spaces.Discrete(n=3)})
    layers = [Normalizer.from_statistics([1e3, 0, -2], [1e-3, 1, 4], 10.0, float64=True), OneHot([3])]
    features = [nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Mish()), nn.Identity()]
    actions = spaces.MultiDiscrete(nvec=(3, 1, 4), start=(0, 0, -2), shape=(3,))
    policy = chain("mixed_ports", observations, actions, layers, 11, cell="lstm", features=features, **options)
    policy.float64_ports = ("obs.joints",)
    return policy.with_options(policy.options)


def replay(command, bundles, **environment):
    arguments = [*map(str, command), *map(str, bundles)]
    return subprocess.run(arguments, capture_output=True, text=True, env=os.environ | environment, timeout=600)


def with_wrong_weight(bundle, folder):
    """The largest weight of policy.onnx and of policy.pt is 1% too large."""
    shutil.copytree(bundle, folder)
    model = onnx.load(folder / "policy.onnx")
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(1.01), weight.name))
    onnx.save(model, folder / "policy.onnx")

    with zipfile.ZipFile(bundle / "policy.pt") as source, zipfile.ZipFile(folder / "policy.pt", "w") as damaged:
        largest = max((x for x in source.infolist() if "/constants/" in x.filename), key=lambda x: x.file_size)
        for member in source.infolist():
            data = source.read(member)
            wrong = member is largest
            damaged.writestr(member, (np.frombuffer(data, np.float32) * np.float32(1.01)).tobytes() if wrong else data)
    return folder


def without_resets(bundle, folder):
    """The recording no longer says where episodes start, so a program that carries memory goes astray."""
    shutil.copytree(bundle, folder)
    cleared = io.BytesIO()
    np.save(cleared, np.zeros_like(np.load(bundle / "vectors.npz")["first"]))
    with zipfile.ZipFile(bundle / "vectors.npz") as source, zipfile.ZipFile(folder / "vectors.npz", "w") as changed:
        for name in source.namelist():
            changed.writestr(name, cleared.getvalue() if name == "first.npy" else source.read(name))
    return folder


def cut_short(bundle, folder):
    shutil.copytree(bundle, folder)
    for name in ("policy.onnx", "policy.pt"):
        (folder / name).write_bytes((bundle / name).read_bytes()[:1000])
    return folder


# Each damage, with the exit status and the words that a program must answer it with.
DAMAGES = [(with_wrong_weight, 1, "FAILED at step"), (without_resets, 1, ": state["), (cut_short, 2, "error: ")]
