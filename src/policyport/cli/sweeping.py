"""What `bench` and `suite` share: the options of a sweep, and how a run ends."""

import signal
from collections.abc import Callable
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from policyport.cli.console import progress, show, show_json, show_table, tell
from policyport.contract.errors import InputError
from policyport.contract.progress import Progress

if TYPE_CHECKING:
    from policyport.bench.results import Results
    from policyport.bench.sweep import Sweep

_INTERRUPTED = 128 + signal.SIGINT


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


Quick = Annotated[bool, typer.Option("--quick", help="Batch 1 on one thread, briefly, in reused workers.")]
Backends = Annotated[list[str] | None, _option("--backend", "NAME,...", "Default: every one that can run.")]
Devices = Annotated[list[str] | None, _option("--device", "NAME,...", "cpu, cuda or cuda:N. Default: cpu.")]
Batches = Annotated[list[str] | None, _option("--batch", "N,...", "From 1 to 4096. Default: 1,16,256,4096.")]
Threads = Annotated[list[str] | None, _option("--threads", "N,...", "Default: 1, and all cores up to 4.")]
Rate = Annotated[float | None, _option("--rate", "HZ", "Call at this control rate, asleep in between.")]
Processes = Annotated[int | None, _option("--processes", "N", "Fresh processes for each row. Default: 5; quick, 3.")]
Seconds = Annotated[float | None, _option("--seconds", "S", "For each row in each process. Default: 0.25.")]
ReuseWorkers = Annotated[bool, typer.Option("--reuse-workers", help="Keep workers from one policy to the next.")]
MaxCall = Annotated[float | None, _option("--max-call", "S", "Skip a batch on the CPU if a call would take longer.")]
TimeLimit = Annotated[float | None, _option("--time-limit", "S", "Stop timing this long after the start.")]
Timeout = Annotated[float, _option("--timeout", "S", "A worker silent for this long has hung. Default: 300.")]
Jobs = Annotated[int, _option("--jobs", "N", "Policies to export and check side by side. Default: 1.")]
Tf32 = Annotated[bool, typer.Option("--tf32", help="Allow TF32 on the GPU. Such rows are marked unchecked.")]


def _plan(
    *,
    quick: Quick = False,
    backends: Backends = None,
    devices: Devices = None,
    batches: Batches = None,
    threads: Threads = None,
    rate_hz: Rate = None,
    processes: Processes = None,
    seconds: Seconds = None,
    reuse_workers: ReuseWorkers = False,
    max_call_s: MaxCall = None,
    time_limit_s: TimeLimit = None,
    timeout_s: Timeout = 300.0,
    jobs: Jobs = 1,
    tf32: Tf32 = False,
) -> "Sweep":
    from policyport.bench.sweep import plan_sweep

    return plan_sweep(
        quick=quick,
        backends=_split("--backend", backends),
        devices=_split("--device", devices),
        batches=_whole_numbers("--batch", batches),
        threads=_whole_numbers("--threads", threads),
        rate_hz=rate_hz,
        processes=processes,
        seconds=seconds,
        reuse_workers=reuse_workers,
        max_call_s=max_call_s,
        time_limit_s=time_limit_s,
        timeout_s=timeout_s,
        jobs=jobs,
        tf32=tf32,
    )


def takes_sweep(command: Callable[..., None]) -> Callable[..., None]:
    """Offers the options of `_plan` in place of a command's `sweep` parameter."""
    shared = signature(_plan).parameters
    own = [parameter for name, parameter in signature(command).parameters.items() if name != "sweep"]

    def with_sweep(**options: Any) -> None:
        sweep = _plan(**{name: options.pop(name) for name in shared})
        command(**options, sweep=sweep)

    vars(with_sweep)["__signature__"] = Signature([*own, *shared.values()])
    with_sweep.__doc__ = command.__doc__
    return with_sweep


def _split(option: str, values: list[str] | None) -> list[str]:
    """An option may be repeated, hold a list, or both."""
    parts = " ".join(values or ()).replace(",", " ").split()
    if values and not parts:
        raise InputError(f"{option} is empty. Give it a value, or leave it out.")
    return parts


def _whole_numbers(option: str, values: list[str] | None) -> list[int]:
    parts = _split(option, values)
    try:
        return [int(part) for part in parts]
    except ValueError as error:
        raise InputError(f"{option} is {','.join(parts)!r}. Use whole numbers, such as 1,4.") from error


def run_and_show(run: Callable[[Progress], "Results"], written: list[Path], as_json: bool) -> None:
    """Exits 1 if a row failed, and as an interrupted program does on Ctrl-C or SIGTERM."""
    from policyport.api.bench import Interrupted

    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress() as say:
            results = run(say)
        status = 1 if results.failed else 0
    except Interrupted as interrupted:
        if interrupted.results is None:
            tell("Interrupted before anything was timed.")
            raise typer.Exit(_INTERRUPTED) from None
        results, status = interrupted.results, _INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, earlier)
    if as_json:
        show_json(results.model_dump(mode="json"))
    else:
        show_results([results])
    if written:
        tell(f"Wrote {' and '.join(map(str, written))}")
    raise typer.Exit(status)


def show_results(runs: list["Results"], deadline_ms: float | None = None) -> None:
    from policyport.report.tables import advice_table, case_table, omissions
    from policyport.report.view import gather

    for number, site in enumerate(gather(runs, deadline_ms)):
        show("\n" * bool(number) + site.title)
        for table in (case_table(site), advice_table(site)):
            if table.rows:
                show()
                show_table(table.header, table.rows)
        if remarks := [*omissions(site.rows), *site.cautions]:
            show("\n" + "\n".join(remarks))
