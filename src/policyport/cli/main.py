"""The `policyport` program: its commands, and the exit status of each kind of failure."""

import atexit
import gc
import io
import os
import sys
from importlib import import_module

import typer

from policyport.cli.console import tell
from policyport.contract.errors import InputError, PolicyportError

# Each is the function `command` in the module of that name, with its `SETTINGS` for typer if it has any.
COMMANDS = ("export", "check", "bench", "report", "compare", "inspect", "families", "suite", "compile")

app = typer.Typer(
    help="Export reinforcement-learning policies, prove the files right, and time them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(lambda: None)
for name in COMMANDS:
    module = import_module(f"policyport.cli.{name}")
    app.command(name, **getattr(module, "SETTINGS", {}))(module.command)


def run() -> None:
    """`main` as a whole process. It ends without unloading torch, which takes a second and 100 MB."""
    # torch and its exporter make millions of lasting objects, which are not worth scanning again and again.
    gc.set_threshold(100_000)
    status = None

    @atexit.register  # First in, so it runs after the handlers that clean up behind the command.
    def leave() -> None:
        if isinstance(status, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    try:
        main()
    except SystemExit as stop:
        status = stop.code
        raise


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can show a micro sign, or a name.
    try:
        app(arguments, prog_name="policyport")
    except PolicyportError as error:
        tell(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        tell(f"error: {place}{error.strerror or error}. Check the path, its permissions and the free space.")
        sys.exit(InputError.exit_status)
