"""The whole proof of the check, as Markdown tables: `make prove-check`. It exits 1 on a miss or a false alarm."""

import argparse
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from policyport import CheckFailed, check_bundle, export_policy
from policyport.api.sources import resolve_policy
from policyport.contract.actions import StepOptions
from policyport.models.catalogue import FAMILIES
from tests.parity.faults import FAULTS
from tests.parity.planting import verdicts_on
from tests.parity.policies import POLICIES
from tests.parity.published import published_exports, published_sources
from tests.parity.trained import Mould, as_if_trained, with_every_port

WAYS = ("onnx", "native", "torchscript", "pt2", "eager", "replay", "audit onnx", "audit torchscript")
# Between them: a normaliser, both recurrent cells, remembered actions, a frame stack, options and hybrid actions.
FAULTY_FAMILIES = {
    "gaussian_lstm": {"normalize_observation": True},
    "option_critic": {},
    "drqn": {"rnn": "GRU"},
    "frame_stack": {},
    "mpdqn": {},
}


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def prove_faults(work, arguments):
    policies = {name: build() for name, build in POLICIES.items()}
    for name, options in FAULTY_FAMILIES.items():
        policy = as_if_trained(name, 1, **options)
        policies[name] = policy.with_options(StepOptions(mask=bool(policy.spec().choices)))
    bundles = {name: export_policy(policy, work / name).bundle.path for name, policy in policies.items()}
    header("Fault", *WAYS, "Cause named")
    problems, totals = [], Counter()
    for title, fault in FAULTS.items():
        counts = Counter()
        for name, policy in policies.items():
            with tempfile.TemporaryDirectory(dir=work) as folder:
                verdicts = verdicts_on(fault, policy, bundles[name], Path(folder))
            counts.update((way, "planted") for way in verdicts)
            counts.update((way, "caught") for way, verdict in verdicts.items() if verdict.status == "failed")
            counts["named"] += bool(verdicts) and any(fault.cause in x for x in verdicts["onnx"].likely_causes)
            problems += [f"{title} in {name}, {way}: {x.status}" for way, x in verdicts.items() if x.status != "failed"]
        row(title, *_shares(counts))
        totals += counts
    row("**All**", *_shares(totals))
    return problems


def _shares(counts):
    caught = [f"{counts[way, 'caught']}/{counts[way, 'planted']}" if counts[way, "planted"] else "" for way in WAYS]
    return *caught, f"{counts['named']}/{counts['onnx', 'planted']}"


class Tally:
    """Verdicts on correct files."""

    def __init__(self):
        self.verdicts, self.problems = defaultdict(list), []

    def add(self, label, report):
        for verdict in (verdict for verdict in report.verdicts if verdict.status != "skipped"):
            self.verdicts[verdict.backend].append((verdict, label))
        if not report.passed:
            self._alarm(f"{label}: {report.summary()}")

    def _alarm(self, text):
        self.problems.append(text)
        print(text, file=sys.stderr, flush=True)

    def export(self, label, policy, folder, seed, export=export_policy):
        """Export's own check runs on every format. A second one runs the ONNX file on other inputs, natively too."""
        try:
            self.add(label, export(policy, folder).report)
        except CheckFailed as error:
            self._alarm(f"{label}: {error}")
        else:
            self.add(label, check_bundle(folder / "policy.onnx", seed=seed + 1))
            shutil.rmtree(folder)

    def show(self):
        header("Backend", "Checks", "False alarms", "Rows", "Near-ties", "Largest share of a bound")
        for backend, labelled in self.verdicts.items():
            verdicts = [verdict for verdict, _ in labelled]
            share, label = max((verdict.share_of_bound or 0, label) for verdict, label in labelled)
            ties = sum(verdict.choices.near_ties for verdict in verdicts if verdict.choices)
            alarms, rows = sum(not verdict.passed for verdict in verdicts), sum(verdict.rows for verdict in verdicts)
            row(backend, len(verdicts), alarms, f"{rows:,}", ties, f"{share:.0%} ({label})")
        return self.problems


def prove_families(work, arguments):
    tally = Tally()
    for family in arguments.family or FAMILIES:
        moulds = {}
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            policy = with_every_port(as_if_trained(family, seed)) if seed % 2 else as_if_trained(family, seed)
            if policy.options not in moulds:
                moulds[policy.options] = Mould(policy)
            tally.export(f"{family}, seed {seed}", policy, work / "bundle", seed, moulds[policy.options].export)
        print(f"{family}: {len(tally.problems)} false alarms so far", file=sys.stderr, flush=True)
    return tally.show()


def prove_published(work, arguments):
    tally, audits = Tally(), Tally()
    for name, source, options in published_sources():
        tally.export(name, resolve_policy(source, **options), work / "bundle", seed=0)
    for file, source, options in published_exports():
        audits.add(f"{file.parent.name}/{file.name}", check_bundle(file, against=source, source_options=options))
    return tally.show() + audits.show()


PARTS = {"faults": prove_faults, "families": prove_families, "published": prove_published}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--family", action="append", choices=FAMILIES)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        problems = PARTS[arguments.part](Path(work), arguments)
    print("", *problems, sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
