"""What the races share: contenders take short turns, so that a spell of noise hits them all alike."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from policyport.bench.timing import time_calls

_WARM_UP_CALLS = 8


def race(
    contenders: Mapping[str, Callable[..., object]],
    inputs: Sequence[tuple[Any, ...]],
    rounds: int = 40,
    turn_s: float = 0.005,
) -> dict[str, float]:
    """Microseconds per call: each turn's median call, then the lower quartile over the rounds."""
    arguments, turns = cycle(inputs), {name: [] for name in contenders}
    for call in contenders.values():
        for _ in range(_WARM_UP_CALLS):
            call(*next(arguments))
    for _ in range(rounds):
        for name, call in contenders.items():
            call(*next(arguments))  # The previous contender has had the caches.
            turns[name].append(np.median(time_calls(call, arguments, turn_s)))
    return {name: float(np.quantile(times, 0.25)) / 1000 for name, times in turns.items()}


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
