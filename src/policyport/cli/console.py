"""What commands print. Results go to stdout, everything else to stderr, and no text is read as markup."""

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from policyport.contract.progress import Progress

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Names come from other people's files: a control character in one must not drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


def show(text: str = "") -> None:
    print(plain(text))


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns that are never wrapped or cut, so that logs keep every figure."""
    lines = [[plain(cell).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def tell(message: str) -> None:
    print(plain(message), file=sys.stderr, flush=True)


@contextmanager
def progress() -> Iterator[Progress]:
    """A spinner on a terminal, and timed lines in a log."""
    if not sys.stderr.isatty():
        start = time.monotonic()
        yield lambda message: tell(f"[{time.monotonic() - start:5.1f} s] {message}")
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda message: status.update(Text(plain(message)))
