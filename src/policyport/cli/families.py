"""`policyport families`: the catalogue."""

import json
import textwrap
from typing import TYPE_CHECKING, Annotated, Any

import typer

from policyport.cli.console import JsonFlag, show, show_json, show_table

if TYPE_CHECKING:
    from policyport.models.catalogue import Family


def command(
    name: Annotated[str | None, typer.Argument(help="One family, to see the values that its options take.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the model families, with their action spaces and options."""
    from policyport.models.catalogue import FAMILIES, find_family

    entries = [_entry(family) for family in (FAMILIES.values() if name is None else [find_family(name)])]
    if as_json:
        show_json(entries if name is None else entries[0])
    elif name is None:
        _show_all(entries)
    else:
        _show_one(entries[0])


def _entry(family: "Family") -> dict[str, Any]:
    from policyport.models.catalogue import SPACE_NAMES
    from policyport.models.listing import option_rows

    return {
        "name": family.name,
        "summary": family.summary,
        "upstream": family.upstream,
        "actions": [SPACE_NAMES[kind] for kind in family.actions],
        "options": [row._asdict() for row in option_rows(family)],
    }


def _show_all(entries: list[dict[str, Any]]) -> None:
    for entry in entries:
        _show_heading(entry)
        usual = {option["default"] for option in entry["options"] if option["name"].endswith(".type")}
        options = [x for x in entry["options"] if not x["types"] or usual.intersection(x["types"])]
        listed = " ".join(f"{option['name']}={_typed(option['default'])}" for option in options)
        show(textwrap.fill(listed, 118, initial_indent="  options: ", subsequent_indent=" " * 11))


def _show_one(entry: dict[str, Any]) -> None:
    _show_heading(entry)
    show()
    rows = [
        (x["name"], _typed(x["default"]), ", ".join(map(_typed, x["choices"])), ", ".join(x["types"]))
        for x in entry["options"]
    ]
    show_table(("option", "default", "values", "for type"), rows)


def _show_heading(entry: dict[str, Any]) -> None:
    show(f"{entry['name']}: {entry['summary']} ({entry['upstream']})")
    show(f"  actions: {', '.join(entry['actions']) or 'none'}")


def _typed(value: Any) -> str:
    """A value as it is written on a command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
