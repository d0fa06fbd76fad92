"""Rewrites that make an ONNX graph lean and reproducible, changing its results by rounding at most.

onnxscript's own optimiser is not used: it deletes `x + 1e-8`, and products with constants near 1 (0.7.2).
"""

from policyport.export.onnx_passes.names import BATCH, name_ports, strip_exporter_notes
from policyport.export.onnx_passes.simplify import simplify

__all__ = ["BATCH", "name_ports", "simplify", "strip_exporter_notes"]
