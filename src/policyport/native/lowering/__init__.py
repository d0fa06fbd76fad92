"""From an ONNX graph to a `Program`. `operators.OPERATORS` has one entry for each operator."""
