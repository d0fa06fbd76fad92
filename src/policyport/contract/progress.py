"""How long work tells its caller what it is doing, without knowing about terminals."""

from collections.abc import Callable

Progress = Callable[[str], None]


def silent(message: str) -> None:
    """The default: libraries print nothing."""
