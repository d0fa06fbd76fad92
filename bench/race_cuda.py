"""The tuned GPU path against plain CUDA eager and TorchScript, host to host, for each bundle named.

A plain contender is the loop that a careful user writes: copy the observation over, call the model in inference
mode, keep the state on the device, copy the action back. It checks no input. All compute in full float32.
"""

import sys
from statistics import geometric_mean

import numpy as np
import torch
from racing import markdown_table, race

import policyport
from policyport.bench.inputs import act_arguments, varied_inputs
from policyport.contract.bundle import Bundle
from policyport.runtime.backends import load_runner
from policyport.runtime.runner import Placement

BATCHES = (1, 256)
PEERS = ("eager", "torchscript")
TARGET = 2


def plain_agent(runner, batch):
    spec, step = runner.spec, runner.step
    names, outputs = spec.input_names, spec.output_names
    ports = {port.name: torch.from_numpy(port.zeros(batch)).cuda() for port in spec.inputs}
    shapes = {name: tuple(tensor.shape) for name, tensor in ports.items()}

    def act(obs, reward=None, mask=None):
        given = {f"obs.{key}": value for key, value in obs.items()} if isinstance(obs, dict) else {"obs": obs}
        if "reward" in ports:
            given["reward"] = np.asarray(reward, np.float32)
        for name, value in given.items():
            ports[name] = torch.from_numpy(value.reshape(shapes[name])).cuda()
        results = []
        for name, value in zip(outputs, step([ports[name] for name in names]), strict=True):
            if name == "next_state":
                ports["state"] = value
            else:
                results.append(value.cpu().numpy())
        return results

    return act


def race_bundle(bundle, batch):
    peers = {name: plain_agent(load_runner(bundle, name, Placement("cuda")), batch) for name in PEERS}
    ours = policyport.load_agent(bundle.path, device="cuda")
    inputs = [act_arguments(bundle.spec, ports) for ports in varied_inputs(bundle.spec, batch)]
    with torch.inference_mode():
        return race({**peers, "ours": ours.act}, inputs, rounds=20)


def main(paths):
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "ieee"
    bundles = [Bundle(path) for path in paths]
    print(f"# The CUDA graph against plain CUDA\n\n{torch.cuda.get_device_name()}, torch {torch.__version__}.")
    print("Microseconds per step, host to host. Written by `bench/race_cuda.py`.")
    for batch in BATCHES:
        times = {bundle.name: race_bundle(bundle, batch) for bundle in bundles}
        gains = {name: min(row[peer] for peer in PEERS) / row["ours"] for name, row in times.items()}
        reached = sum(gain >= TARGET for gain in gains.values())
        print(f"\n## Batch {batch}\n\nGeometric mean {geometric_mean(gains.values()):.2f}x the faster peer.", end=" ")
        print(f"{reached} of {len(gains)} policies reach {TARGET}x.\n")
        rows = [(name, *(f"{us:.1f}" for us in row.values()), f"{gains[name]:.2f}x") for name, row in times.items()]
        print(markdown_table(["Policy", "Eager", "TorchScript", "CUDA graph", "Gain"], rows), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
