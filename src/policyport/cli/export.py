"""policyport export"""

from pathlib import Path
from typing import Annotated

import typer

from policyport.cli import source_options
from policyport.cli.console import JsonFlag, progress, show, show_json
from policyport.cli.describe import show_inspection

SETTINGS = {"context_settings": source_options.CONTEXT_SETTINGS, "epilog": source_options.HELP}


def command(
    context: typer.Context,
    source: source_options.SourceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The bundle's folder.")],
    sample: Annotated[
        bool | None, typer.Option("--sample/--greedy", help="Draw actions from a `noise` input. Default: greedy.")
    ] = None,
    mask: Annotated[bool | None, typer.Option("--mask/--no-mask", help="Take a `mask` of allowed actions.")] = None,
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="More outputs of the network, such as value,q.")
    ] = None,
    opset: Annotated[int | None, typer.Option(help="The ONNX opset, from 15 up. Default: 18.")] = None,
    target: Annotated[
        str | None, typer.Option(help="Fit the ONNX file to onnxruntime-1.11, web, unity or tensorrt.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a policy as ONNX, TorchScript and PT2, and check each file.

    The bundle is kept only if every file passes.
    """
    from policyport.export.folder import require_replaceable

    source, options = source_options.split_source(source, context.args)
    require_replaceable(output)  # Before torch is imported and the checkpoint read.
    with progress() as report_progress:
        report_progress(f"Reading {source}")
        from policyport.api.export import export_policy
        from policyport.api.inspect import inspect_bundle
        from policyport.api.sources import resolve_policy

        bundle, report = export_policy(
            resolve_policy(source, **options),
            output,
            sample=sample,
            mask=mask,
            outputs=",".join(outputs) if outputs else None,
            opset=opset,
            target=target,
            progress=report_progress,
        )
    found = inspect_bundle(bundle)
    if as_json:
        show_json({"path": str(output), **found.model_dump(mode="json"), "check": report.model_dump(mode="json")})
        return
    show_inspection(found, brief=True)
    show(report.summary())
    show(f"Wrote {output}")
