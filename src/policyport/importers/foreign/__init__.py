"""TorchScript and ONNX files made elsewhere."""

from policyport.importers.foreign.opening import open_program
from policyport.importers.foreign.policy import ForeignPolicy

__all__ = ["ForeignPolicy", "open_program"]
