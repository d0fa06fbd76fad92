"""How much a checkpoint may ask of a reader, and how a reader reports a file that it cannot use."""

import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError

MIB = 1 << 20

# What one archive may unpack to, and what the arrays of one pickle may hold.
MAX_UNPACKED = 2048 * MIB
# Weights hardly compress. Past the allowance, a higher ratio is a zip bomb.
MAX_RATIO = 100
RATIO_ALLOWANCE = 32 * MIB
MAX_MEMBERS = 50_000
# Operations in a pickle, or values in a JSON document.
MAX_VALUES = 1_000_000
MAX_DEPTH = 100
# Elements of an observation or action, or the choices of a discrete one.
MAX_SPACE_SIZE = 1 << 23
MAX_YAML = 1 * MIB
MAX_YAML_VALUES = 200_000

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 3, 80, 120


def brief(value: object) -> str:
    """A value from a file, short enough for a message however large it is."""
    return _BRIEF.repr(value)


def listing(names: Iterable[object], most: int = 8) -> str:
    texts = [str(name)[:120] for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def over_limit(label: str, problem: str) -> InputError:
    return InputError(
        f"{label} {problem}, which is past the limit for a checkpoint. If it is a real one, save the policy alone."
    )


@contextmanager
def reading(label: str, kind: str) -> Iterator[None]:
    """Report whatever a parser raises on damaged bytes as bad input. Parsers do not list their exceptions."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename is not None:
            raise InputError(f"Cannot read {label}: {error.strerror}. Check the path and its permissions.") from error
        cause = " ".join(str(error)[:200].split()) or type(error).__name__
        raise InputError(
            f"{label} is truncated, damaged or not {kind} ({cause}). Copy or download it again."
        ) from error


def read_limited(path: Path, limit: int) -> bytes:
    with reading(str(path), "a file"):
        if not path.is_file():
            raise InputError(f"There is no file at {path}. Check the path.")
        if path.stat().st_size > limit:
            raise over_limit(str(path), f"is larger than {limit // MIB} MiB")
        return path.read_bytes()


def plain_parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def check_depth(value: Any, label: str, parts: Callable[[Any], Iterable[Any]] = plain_parts) -> None:
    """Refuse deep nesting without recursing. Shared and circular parts count once."""
    level, seen = [value], {id(value)}
    for _ in range(MAX_DEPTH):
        fresh = {id(part): part for item in level for part in parts(item) if id(part) not in seen}
        if not fresh:
            return
        seen.update(fresh)
        level = list(fresh.values())
    raise over_limit(label, f"nests more than {MAX_DEPTH} levels deep")
