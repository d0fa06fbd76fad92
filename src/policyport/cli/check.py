"""policyport check"""

from pathlib import Path
from typing import Annotated, Any

import typer

from policyport.cli import source_options
from policyport.cli.console import JsonFlag, progress, show, show_json, tell
from policyport.contract.errors import CheckFailed, InputError

SETTINGS = {
    "context_settings": source_options.CONTEXT_SETTINGS,
    "epilog": "SOURCE takes the options of `policyport export`, such as --activation NAME and --normalizer FILE.",
}


def command(
    words: Annotated[list[str], typer.Argument(metavar="PATH...", help="Bundles, folders of bundles, or model files.")],
    against: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Compare with this checkpoint, bundle or file. PATH may be anyone's file."),
    ] = None,
    backend: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Default: all that can run here, except pt2.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    threads: Annotated[int, typer.Option(help="Threads for each backend.")] = 1,
    obs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also compare on these observations (.npy or .npz).")
    ] = None,
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="Also play episodes of this gymnasium environment.")
    ] = None,
    episodes: Annotated[int, typer.Option(help="How many, with --env.")] = 10,
    replay: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run only these steps: a saved failure, or a vectors.npz.")
    ] = None,
    port: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=THEIRS", help="The file's own name for a port, as in action=output_2."),
    ] = None,
    fixed_batch: Annotated[
        bool, typer.Option("--fixed-batch", help="Accept a file that takes only one batch size.")
    ] = False,
    seed: Annotated[int, typer.Option(help="For the drawn inputs and the episodes.")] = 0,
    failures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where failing inputs go. Default: a temporary folder.")
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="Paths to check at once.")] = 1,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a JUnit XML report.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Markdown summary.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that exported files act as their source does.

    Exits 0 if all pass, 1 if one fails or is inconclusive, and 2 if a path cannot be checked.
    """
    from policyport.api.check_many import check_many
    from policyport.parity.summaries import as_junit, as_markdown

    paths, options = _split(words)
    for file in filter(None, (junit, markdown)):
        file.parent.mkdir(parents=True, exist_ok=True)
    with progress() as report_progress:
        run = check_many(
            paths,
            jobs=jobs,
            progress=report_progress,
            against=against,
            source_options=options,
            backends=",".join(backend) if backend else None,
            device=device,
            threads=threads,
            obs=obs,
            env=env,
            episodes=episodes,
            replay=replay,
            ports=_port_names(port or []),
            fixed_batch=fixed_batch,
            seed=seed,
            failures=failures,
        )
    if junit:
        junit.write_bytes(as_junit(run))
    if markdown:
        markdown.write_text(as_markdown(run), encoding="utf-8")
    if as_json:
        show_json(run.model_dump(mode="json"))
    else:
        for report in run.reports:
            show(report.summary())
        if len(run.reports) + len(run.unchecked) > 1:
            show(run.headline())
    for message in dict.fromkeys(unchecked.error for unchecked in run.unchecked):
        tell(f"error: {message}")
    if not run.passed:
        raise typer.Exit(InputError.exit_status if run.unchecked else CheckFailed.exit_status)


def _split(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The parser leaves the options for reading SOURCE among the paths."""
    paths, options, waiting = [], [], list(words)
    while waiting:
        word = waiting.pop(0)
        if not word.startswith("--"):
            paths.append(word)
        elif "=" in word or not waiting or waiting[0].startswith("--"):
            options.append(word)
        else:
            options += [word, waiting.pop(0)]
    if not paths:
        raise InputError(f"PATH is missing, or follows the unknown option {options[0]}. Put it first.")
    return paths, source_options.source_options(options)


def _port_names(pairs: list[str]) -> dict[str, str]:
    names = {ours: theirs for ours, _, theirs in (pair.partition("=") for pair in pairs)}
    if not all(names.values()) or len(names) != len(pairs):
        raise InputError("Write --port as OURS=THEIRS, once for each port, as in --port obs.goal=input_1.")
    return names
