"""Each family on every CPU backend, against a plain ONNX export of the same network.

The plain file comes from `torch.onnx.export` with its defaults, and runs through `session.run` on one thread.
It gets the easier job: only the layers that the action needs, with no argmax, clip or packing of memory. A
recurrent family is exported with torch's own recurrent layers and with written-out gates, and the faster counts.
Ours is the whole step through `agent.act`, with its input checks. Exits 1 if ours is slower on the onnx backend.
"""

import argparse
import copy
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
        h, c = self.layer(x[None], state[None].chunk(2, 2))[1]
        return h[0], torch.cat([h[0], c[0]], 1)


class Bare(nn.Module):
    """A network's layers as a function of its views."""

    def __init__(self, network, names):
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *views):
        made = self.network.act(dict(zip(self.names, views, strict=True)), False)
        return tuple(value for name, value in made.items() if name != "log_std")


def variants(network):
    yield network
    cells = [name for name, module in network.named_modules() if isinstance(module, Cell)]
    if cells:
        network = copy.deepcopy(network)
        for name in cells:
            network.set_submodule(name, TorchCell(network.get_submodule(name)))
        yield network


def plain_export(network, views, batch, path):
    import onnxruntime  # After policyport, which switches its telemetry off.

    examples = tuple(torch.cat([view, view]) for view in views.values())
    free_batch = (tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Bare(network, list(views)).eval(), examples, path, dynamic_shapes=free_batch, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ports = zip(session.get_inputs(), views.values(), strict=True)
    return partial(session.run, None, {port.name: view.numpy().repeat(batch, 0) for port, view in ports})


def time_family(family, batch, backends, rounds, folder):
    policy = example_policy(family).deployed()
    policyport.export_policy(policy, folder / "bundle")
    port, rng = policy.input_ports()[0], np.random.default_rng(0)
    obs = rng.uniform(0, 255 if port.dtype == "uint8" else 1, (batch, *port.shape)).astype(port.dtype)
    reward = {"reward": np.ones(batch, np.float32)} if policy.step.reads_reward else {}
    agents = {backend: policyport.load_agent(folder / "bundle", backend, threads=1) for backend in backends}
    contenders = {backend: partial(agent.act, obs, **reward) for backend, agent in agents.items()}

    views = Trajectory(policy.network.views(), obs[0]).inputs()
    views = views if "prev_n_obs" in views else views | {"obs": torch.from_numpy(obs[:1])}
    for index, network in enumerate(variants(policy.network)):
        contenders[f"plain {index}"] = plain_export(network, views, batch, folder / f"plain{index}.onnx")
    times = race(contenders, [()], rounds)
    return min(time for name, time in times.items() if name not in backends), [times[name] for name in backends]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--onnx-only", action="store_true")
    arguments = parser.parse_args()
    backends, rows, slower = BACKENDS[:1] if arguments.onnx_only else BACKENDS, [], []
    torch.set_num_threads(1)
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            plain, ours = time_family(family, arguments.batch, backends, arguments.rounds, Path(folder))
        rows.append([f"`{family}`", f"{plain:.1f}", f"{plain / ours[0]:.2f}", *(f"{time:.1f}" for time in ours)])
        slower += [family] * (ours[0] > plain)
        print(*rows[-1], file=sys.stderr)
    print(f"Microseconds per call at batch {arguments.batch}, one thread.\n")
    print(markdown_table(["Family", "Plain ONNX", "Plain / onnx", *backends], rows))
    if slower:
        sys.exit(f"Slower than a plain export: {', '.join(slower)}")


if __name__ == "__main__":
    main()
