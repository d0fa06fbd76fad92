"""Runs the recorded episodes of bundles, on the machine and with the ONNX Runtime that will serve them.

    python replay.py BUNDLE...

Exit status: 0 if every step matches, 1 if one does not, 2 if a bundle cannot be used.
"""

import sys
from pathlib import Path

import numpy as np
from policy import Policy


class Mismatch(Exception):
    pass


def certain_rows(spec, recorded):
    """True for each row whose answer is certain. At a near-tie of the two best choices, either is right."""
    certain = ~recorded["excused"]
    if spec["choices"] and spec["scores"]:
        scores = np.where(recorded.get("mask", True), recorded["scores"], -np.inf)
        for block in np.split(scores, np.cumsum(spec["choices"])[:-1], 1):
            if block.shape[1] > 1:
                second, best = np.sort(block, 1)[:, -2:].T
                certain &= best > second + 2 * recorded["bound.scores"].max()
    return certain


def compare(name, found, recorded, rows, bound):
    wrong = ~(np.abs(found - recorded[name]) <= bound).reshape(len(rows), -1) & rows[:, None]
    for row, element in np.argwhere(wrong)[:1]:
        values = (np.ravel(array[row])[element] for array in (found, recorded[name]))
        raise Mismatch("row {}: {}[{}] is {:.8g}, and should be {:.8g}".format(row, name, element, *values))


def replay(bundle):
    """Returns how many rows were judged."""
    arrays = dict(np.load(bundle / "vectors.npz"))
    steps, batch = arrays["first"].shape
    policy, certain, judged = Policy(bundle / "policy.onnx", batch), None, 0
    for step in range(steps):
        recorded = {name: array[step] for name, array in arrays.items()}
        try:
            policy.reset(recorded["first"])
            if policy.state is not None and step > 0:
                # The carried memory and the recorded one may each be a bound from the truth.
                compare("state", policy.state, recorded, certain, 2 * arrays["bound.next_state"][step - 1])
                # Rounding grows over an episode, and the bounds are for one step.
                policy.state = recorded["state"]
            made = policy.step({name: recorded[name] for name in policy.ports if name != "state"})
            certain = certain_rows(policy.spec, recorded)
            for name, value in made.items():
                compare(name, value, recorded, certain, recorded.get(f"bound.{name}", 0))
        except Mismatch as mismatch:
            raise Mismatch(f"step {step}, {mismatch}") from None
        judged += int(certain.sum())
    if not judged:
        raise ValueError("no recorded step can be judged")
    return judged


def main(bundles):
    if not bundles:
        print("usage: python replay.py BUNDLE...", file=sys.stderr)
        return 2
    status = 0
    for bundle in bundles:
        try:
            print(f"{bundle}: passed, {replay(Path(bundle))} steps")
        except Mismatch as mismatch:
            print(f"{bundle}: FAILED at {mismatch}")
            status = max(status, 1)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            print(f"{bundle}: error: {error}", file=sys.stderr)
            status = 2
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
