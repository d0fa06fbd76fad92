"""The native backend against the fastest other ways to run a policy: NumPy in, NumPy out, one thread.

Run it with `make race-native`. Every peer must agree with ours before it is timed.
"""

import argparse
import ctypes
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnx
import torch
from race_native_field import kept_bundle, makers
from race_native_peers import GCC, GENERATED_C, HERE, PEERS, RUNTIMES
from racing import markdown_table, race

import policyport
from policyport.bench.inputs import act_arguments, varied_inputs
from policyport.bench.machine import this_machine
from policyport.native.placement import place_constants
from policyport.native.target import host_target

OURS = "Native"
BATCHES = (1, 16, 256, 4096)
# A batch is halved until it takes fewer multiply-adds, so that the image policies do not take up the whole run.
MOST_MULTIPLY_ADDS = 10**10
WIDE = 256
# Its builds take a quarter of a minute each, so it races one group unless it is asked to race all.
SLOW_TO_BUILD = "AOTInductor"


@dataclass
class Entry:
    group: str
    name: str
    convolves: bool
    widest: int
    weight_bytes: int
    read_us: float
    # By the batch asked for: the batch that ran, and each contender's microseconds.
    times: dict[int, tuple[int, dict[str, float]]]

    def gain(self, batch, peers=RUNTIMES):
        times = self.times[batch][1]
        return min((times[peer] / times[OURS] for peer in peers if peer in times), default=None)


def reading_timer(work):
    subprocess.run([*GCC, "-shared", HERE / "race_native_limit.c", "-o", work / "limit.so"], check=True)
    read_seconds = ctypes.CDLL(str(work.resolve() / "limit.so")).read_seconds
    read_seconds.restype, read_seconds.argtypes = ctypes.c_double, (ctypes.c_void_p, ctypes.c_size_t)

    def read_us(size):
        blocks = [place_constants(bytes(size)) for _ in range(4)]
        return 1e6 * min(read_seconds(block.ctypes.data, size) for block in blocks)

    return read_us


def contenders(bundle, batch, work, peers, inputs):
    """Ours, and each peer that takes the policy and gives the same first answer."""
    ours = policyport.load_agent(bundle.path, "native")
    ours.act(*inputs[0])
    expected, found = next(iter(ours.outputs.values())).ravel(), {OURS: ours.act}
    for name in peers:
        try:
            if act := PEERS[name](bundle, batch, work):
                with torch.inference_mode():
                    close = np.isclose(act(*inputs[0]).ravel(), expected, rtol=1e-3, atol=1e-3)
                if close.mean() < 0.99:
                    raise ValueError("its answers differ")
                found[name] = act
        except ImportError:
            raise
        except Exception as error:  # Each peer refuses a graph in its own way.
            print(f"  {name} is left out at batch {batch}: {str(error).strip()[:300]}", file=sys.stderr)
    return found


def race_policy(group, name, make, options, read_us):
    work = options.work / re.sub(r"\W+", "-", f"{group} {name}").lower()
    bundle = kept_bundle(make, work / "bundle")
    summary = policyport.load_agent(bundle.path, "native").runner.executable.summary
    peers = [peer for peer in PEERS if peer != SLOW_TO_BUILD or options.inductor in (group, "all")]
    times = {}
    if options.prepare:
        print(f"Preparing {name}", file=sys.stderr)
        peers = [peer for peer in peers if peer == SLOW_TO_BUILD or peer in GENERATED_C]
    for asked in options.batches[: 2 if options.prepare else None]:
        batch = min(asked, 1 << (MOST_MULTIPLY_ADDS // summary.multiply_adds).bit_length() - 1)
        inputs = [act_arguments(bundle.spec, ports) for ports in varied_inputs(bundle.spec, batch)]
        acts = contenders(bundle, batch, work, peers, inputs)
        if options.prepare:
            continue
        rounds = int(np.clip(2e9 / (batch * summary.multiply_adds), 4, 30))
        with torch.inference_mode():
            times[asked] = batch, race(acts, inputs, rounds, turn_s=0.002)
        print(f"{name}, batch {batch}:", *(f"{k} {us:.2f};" for k, us in times[asked][1].items()), file=sys.stderr)
    graph = onnx.load(bundle.path / "policy.onnx").graph
    convolves = any(node.op_type == "Conv" for node in graph.node)
    widest = max((min(weights.dims) for weights in graph.initializer if len(weights.dims) == 2), default=0)
    return Entry(group, name, convolves, widest, summary.weight_bytes, read_us(summary.weight_bytes), times)


def microseconds(us):
    return "" if us is None else f"{us:.{2 if us < 10 else 1 if us < 100 else 0}f}"


def ratio(gain):
    return "" if gain is None else f"{gain:.2f}x"


def summary_table(entries, batches):
    plain = [entry for entry in entries if not entry.convolves]
    trained = [entry for entry in plain if entry.group == "Trained"]
    fastest, rows = "the fastest runtime", []
    cases = [
        ("dense and recurrent", 1, plain, fastest, RUNTIMES),
        ("trained policies alone", 1, trained, fastest, RUNTIMES),
        (f"trained, {WIDE} or more wide", 1, [e for e in trained if e.widest >= WIDE], fastest, RUNTIMES),
        (f"all that are {WIDE} or more wide", 1, [e for e in plain if e.widest >= WIDE], fastest, RUNTIMES),
        *(("dense", 1, plain, peer, [peer]) for peer in GENERATED_C),
        ("convolutional", 1, [entry for entry in entries if entry.convolves], fastest, RUNTIMES),
        *(("all", batch, entries, fastest, RUNTIMES) for batch in batches if batch > 1),
    ]
    for case, batch, chosen, against, peers in cases:
        gains = [(e.gain(batch, peers), e.name) for e in chosen if batch in e.times and e.gain(batch, peers)]
        if gains:
            mean, (least, name) = geometric_mean(gain for gain, _ in gains), min(gains)
            rows.append((batch, case, len(gains), against, ratio(mean), f"{ratio(least)} ({name})"))
    return markdown_table(["Batch", "Policies", "Count", "Against", "Geometric mean", "Least"], rows)


def batch_table(entries, asked):
    single = asked == 1
    names, rows = [*(PEERS if single else RUNTIMES), OURS], []
    for entry in entries:
        batch, times = entry.times[asked]
        row = [entry.name + f" (batch {batch})" * (batch != asked), entry.group]
        row += [*(microseconds(times.get(name)) for name in names), ratio(entry.gain(asked))]
        if single:
            row += [ratio(entry.gain(1, GENERATED_C)), f"{entry.weight_bytes / 1000:.0f}", microseconds(entry.read_us)]
        rows.append(row)
    more = ["Gain over C", "Weights, kB", "Reading them"] * single
    return markdown_table(["Policy", "Group", *names, "Gain", *more], rows)


def page(entries, batches, left_out):
    machine = this_machine()
    versions = machine.versions | {name: version(name) for name in ("openvino", "emx-onnx-cgen")}
    parts = [
        "# Native code against other runtimes",
        f"{machine.hardware}, {host_target().unit.name}. {', '.join(map(' '.join, versions.items()))}.",
        "Microseconds per call on one thread, written by `make race-native`. [The method](../docs/native.md#speed) "
        'explains the columns. "Gain" is over the fastest runtime, and an empty cell was not raced.',
        summary_table(entries, batches),
    ]
    if left_out:
        parts.append(f"Left out, as policyport cannot import or compile them: {', '.join(left_out)}.")
    for batch in batches:
        parts += [f"## Batch {batch}", batch_table(entries, batch)]
    return "\n\n".join(parts) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="where bundles and the peers' builds are kept")
    parser.add_argument("--policies", action="append", default=[], help="a folder of folders of trained policies")
    parser.add_argument("--only", default="", help="a regular expression for 'group name'")
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--inductor", default="Common sizes", help="the group that AOTInductor races, all, or none")
    parser.add_argument("--prepare", action="store_true", help="export and build, and time nothing")
    parser.add_argument("--output", type=Path, help="the Markdown page; by default it is printed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.work.mkdir(parents=True, exist_ok=True)
    read_us, entries, left_out = reading_timer(options.work), [], []
    for group, members in makers(options.policies).items():
        for name, make in members.items():
            if re.search(options.only, f"{group} {name}"):
                try:
                    entries.append(race_policy(group, name, make, options, read_us))
                except policyport.InputError as error:
                    print(f"{name} is left out: {error}", file=sys.stderr)
                    left_out.append(name)
    if options.prepare:
        return
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(page(entries, options.batches, left_out), "utf-8")
    print(summary_table(entries, options.batches) if options.output else page(entries, options.batches, left_out))


if __name__ == "__main__":
    main()
