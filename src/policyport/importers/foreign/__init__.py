"""TorchScript and ONNX files made elsewhere. Only the TorchScript reader imports torch."""

from policyport.importers.foreign.policy import ForeignPolicy

__all__ = ["ForeignPolicy"]
