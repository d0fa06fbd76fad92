"""Each family on every CPU backend, against plain ONNX exports of the same network.

A plain file comes from `torch.onnx.export` with its defaults, and runs through `session.run` on one thread. A
recurrent family is exported with torch's own recurrent layers and with written-out gates, and the faster counts.
"Plain" does the same job as ours, from observation to action. "Layers only" stops at the scores and is handed its
frame stacks ready made. Ours runs through `agent.act`, with its input checks.

Exits 1 if a family is slower on the onnx backend than its plain file.
"""

import argparse
import copy
import logging
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from racing import markdown_table, race
from torch import nn

import policyport
from policyport.export.program import Positional
from policyport.models.blocks.recurrent import Cell
from policyport.models.build import example_policy
from policyport.models.catalogue import FAMILIES
from policyport.models.training.trajectory import Trajectory

BACKENDS = ("onnx", "native", "torchscript", "pt2", "eager")


class TorchCell(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.layer = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}[cell.kind](cell.input_size, cell.hidden_size)
        self.layer.load_state_dict({f"{name}_l0": weight for name, weight in cell.state_dict().items()})

    def forward(self, x, state):
        if not isinstance(self.layer, nn.LSTM):
            h = self.layer(x[None], state[None])[1][0]
            return h, h
        h, c = self.layer(x[None], tuple(part.contiguous()[None] for part in state.chunk(2, 1)))[1]
        return h[0], torch.cat([h[0], c[0]], 1)


class Layers(nn.Module):
    """A network's layers as a function of its views."""

    def __init__(self, network, names):
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *views):
        made = self.network.act(dict(zip(self.names, views, strict=True)), False)
        return tuple(value for name, value in made.items() if name != "log_std")


def variants(step):
    yield step
    cells = [name for name, module in step.named_modules() if isinstance(module, Cell)]
    if cells:
        step = copy.deepcopy(step)
        for name in cells:
            step.set_submodule(name, TorchCell(step.get_submodule(name)))
        yield step


def plain_export(module, rows, batch, path):
    """`rows` holds each input as a batch of one."""
    import onnxruntime  # After policyport, which switches its telemetry off.

    examples = tuple(torch.cat([row, row]) for row in rows)
    free_batch = (tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), examples, path, dynamic_shapes=free_batch, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ports = zip(session.get_inputs(), rows, strict=True)
    return partial(session.run, None, {port.name: row.numpy().repeat(batch, 0) for port, row in ports})


def time_family(family, batch, backends, rounds, folder):
    policy = example_policy(family).deployed()
    policyport.export_policy(policy, folder / "bundle")
    port, rng = policy.input_ports()[0], np.random.default_rng(0)
    obs = rng.uniform(0, 255 if port.dtype == "uint8" else 1, (batch, *port.shape)).astype(port.dtype)
    reward = {"reward": np.ones(batch, np.float32)} if policy.step.reads_reward else {}
    agents = {backend: policyport.load_agent(folder / "bundle", backend, threads=1) for backend in backends}
    contenders = {backend: partial(agent.act, obs, **reward) for backend, agent in agents.items()}

    first = {"obs": torch.from_numpy(obs[:1])}
    ports = {port.name: torch.from_numpy(port.zeros(1)) for port in policy.input_ports()} | first
    views = Trajectory(policy.network.views(), obs[0]).inputs()
    views = views if "prev_n_obs" in views else views | first
    for index, step in enumerate(variants(policy.step)):
        peers = {"plain": (Positional(step, list(ports), policy.output_names()), ports)}
        peers["layers"] = Layers(step.network, list(views)), views
        for peer, (module, inputs) in peers.items():
            contenders[f"{peer} {index}"] = plain_export(module, inputs.values(), batch, folder / f"{peer}{index}.onnx")
    times = race(contenders, [()], rounds)
    return {kind: min(x for name, x in times.items() if name.split()[0] == kind) for kind in (*backends, *peers)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--onnx-only", action="store_true")
    arguments = parser.parse_args()
    backends, rows, slower = BACKENDS[:1] if arguments.onnx_only else BACKENDS, [], []
    torch.set_num_threads(1)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It logs on every export that torchvision is absent.
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            times = time_family(family, arguments.batch, backends, arguments.rounds, Path(folder))
        rows.append([f"`{family}`", *(f"{x:.1f}" for x in times.values()), f"{times['plain'] / times['onnx']:.2f}"])
        slower += [family] * (times["onnx"] > times["plain"])
        print(*rows[-1], file=sys.stderr)
    print(f"Microseconds per call at batch {arguments.batch}, one thread.\n")
    print(markdown_table(["Family", *backends, "Plain", "Layers only", "Plain / onnx"], rows))
    if slower:
        sys.exit(f"Slower than a plain export: {', '.join(slower)}")


if __name__ == "__main__":
    main()
