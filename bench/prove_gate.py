"""Counts the gate's false alarms on identical code, and its misses of a planted 25% slowdown.

Run it with `make prove-gate`. Each trial is three quick runs of a real policy in fresh processes: a baseline,
the same again, and one in which a single backend's calls are stretched. It exits 1 on more than one error of a kind.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from racing import markdown_table
from torch import nn

import policyport
from policyport.bench.gate import compare
from policyport.bench.machine import this_machine
from policyport.bench.results import Results
from tests.bench.fakes import Stretched, measure
from tests.parity.policies import WIDTH, chain, unbounded

SLOWDOWN = 0.25


def mlp():
    layers = [nn.Linear(48, 512), nn.ELU(), nn.Linear(512, 256), nn.ELU(), nn.Linear(256, WIDTH)]
    return chain("mlp", unbounded(48), unbounded(12), [nn.Identity()], WIDTH, features=[nn.Sequential(*layers)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--backends", nargs="+", default=["onnx", "native"])
    options, machine = parser.parse_args(), this_machine()
    false_alarms, misses, same_ratios, planted_ratios = 0, 0, [], []
    with tempfile.TemporaryDirectory() as folder:
        policyport.export_policy(mlp(), folder)

        def run(slowed=None):
            rows = measure(options.backends, Stretched(Path(folder), slowed, SLOWDOWN), quick=True, processes=None)
            return Results(machine=machine, rows=rows)

        for trial in range(options.trials):
            slowed = options.backends[trial % len(options.backends)]
            baseline = run()
            same, planted = compare(baseline, run()), compare(baseline, run(slowed))
            found = next(change for change in planted.changes if change.case.backend == slowed)
            false_alarms += not same.passed
            misses += found.verdict != "slower"
            same_ratios += [change.ratio for change in same.changes]
            planted_ratios.append(found.ratio)
            print(f"trial {trial + 1}: {false_alarms} false alarms, {misses} misses", file=sys.stderr)

    def line(name, errors, ratios):
        spread = (f"{ratio - 1:+.1%}" for ratio in (min(ratios), median(ratios), max(ratios)))
        return [name, f"{errors} of {options.trials}", *spread]

    rows = [line("Identical code", false_alarms, same_ratios), line("25% slower", misses, planted_ratios)]
    print(markdown_table(["Planted", "Wrong verdicts", "Least change seen", "Median", "Most"], rows))
    return int(max(false_alarms, misses) > 1)


if __name__ == "__main__":
    sys.exit(main())
