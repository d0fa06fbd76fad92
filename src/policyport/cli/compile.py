"""policyport compile"""

from pathlib import Path
from typing import Annotated

import typer

from policyport.cli.console import JsonFlag, show, show_json, tell


def command(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle, or the ONNX file of one.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where the two files go.")] = Path(),
    triple: Annotated[
        str | None, typer.Option(help="The system, such as aarch64-linux-gnu. Default: this machine's.")
    ] = None,
    cpu: Annotated[
        str | None, typer.Option(help="For x86-64: x86-64-v2 (SSE4), x86-64-v3 (AVX2, the default) or x86-64-v4.")
    ] = None,
    name: Annotated[str, typer.Option(help="Names the files, and starts every name in the header.")] = "policy",
    as_json: JsonFlag = False,
) -> None:
    """Write a policy as an object file and a C header.

    Its one step function needs no heap, no library and no Python.
    """
    from policyport.api.compile import compile_bundle

    compiled = compile_bundle(bundle, output, triple=triple, cpu=cpu, name=name)
    if not compiled.checked:
        tell(f"warning: {bundle} has no recorded steps, so the code was not checked. Name the whole bundle.")
    if as_json:
        show_json(compiled.model_dump(mode="json"))
        return
    show(f"Wrote {compiled.object_file} ({compiled.object_bytes:,} bytes) for {compiled.triple}, {compiled.cpu}")
    show(f"Wrote {compiled.header}: {compiled.function}() with a workspace of {compiled.workspace_bytes:,} bytes")
