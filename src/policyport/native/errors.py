"""What the compiler raises when it cannot take a graph."""

from policyport.contract.errors import BackendUnavailable


class UnsupportedGraph(BackendUnavailable):
    """The graph needs something that the compiler lacks. ONNX Runtime may still run it."""
