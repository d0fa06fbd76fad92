"""Recording a bundle's vectors.npz."""

from policyport.contract.vectors import dump_vectors
from policyport.parity.cases import drawn_episodes
from policyport.parity.inputs import InputSource, Kind
from policyport.parity.reference import Reference

_PLAN: list[tuple[Kind, int]] = [("typical", 16), ("wide", 2), ("bounds", 2), ("far", 4)]
_IMAGE_PLAN: list[tuple[Kind, int]] = [("typical", 4), ("far", 1)]


def record_vectors(reference: Reference) -> bytes:
    """A few short episodes, which end on harsh inputs. The same policy gives the same bytes."""
    plan, batch = (_IMAGE_PLAN, 2) if reference.takes_images else (_PLAN, 4)
    source = InputSource(reference.spec, reference.statistics, seed=0)
    return dump_vectors(drawn_episodes(reference, source, plan, batch), reference.spec)
