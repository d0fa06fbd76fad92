"""The failures that users are meant to see. Anything else is a bug and keeps its traceback."""


class PolicyportError(Exception):
    """A failure whose message names the cause and the next step."""

    exit_status = 1


class InputError(PolicyportError, ValueError):
    """A file, option or observation cannot be used."""

    exit_status = 2


class BackendUnavailable(InputError):
    """A backend cannot run this policy on this machine or device."""


class NonFiniteOutput(PolicyportError, ValueError):
    """The policy answered a finite observation with NaN or infinity."""


class ExportError(PolicyportError):
    """A policy cannot be expressed in one of the formats."""

    exit_status = 2


class CheckFailed(PolicyportError):
    """An exported file does not act as its source does."""
