"""policyport inspect"""

import typer

from policyport.cli import source_options
from policyport.cli.console import JsonFlag, show_json
from policyport.cli.describe import show_inspection

SETTINGS = {"context_settings": source_options.CONTEXT_SETTINGS, "epilog": source_options.HELP}


def command(context: typer.Context, source: source_options.SourceArgument, as_json: JsonFlag = False) -> None:
    """Show what a checkpoint, bundle or model file holds.

    It lists the ports, each setting with where it came from, and what is left to the caller.
    """
    from policyport.api.inspect import inspect_source

    source, options = source_options.split_source(source, context.args)
    found = inspect_source(source, **options)
    if as_json:
        show_json(found.model_dump(mode="json"))
    else:
        show_inspection(found)
