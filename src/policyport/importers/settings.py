"""The options that only one importer knows."""

from typing import TypeVar

from pydantic import ValidationError

from policyport.contract.errors import InputError
from policyport.contract.record import Record, first_problem
from policyport.importers.options import ImportOptions

Own = TypeVar("Own", bound=Record)


def own_options(kind: type[Own], options: ImportOptions) -> Own:
    given = options.options or {}
    for name in sorted(given.keys() - kind.model_fields.keys()):
        raise InputError(f"Unknown option {name!r} for this source. Its own are: {', '.join(kind.model_fields)}.")
    try:
        return kind(**given)
    except ValidationError as error:
        raise InputError(f"Cannot use the option {first_problem(error)}.") from error
