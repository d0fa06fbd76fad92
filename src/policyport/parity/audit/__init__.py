"""The audit of an ONNX or TorchScript file made by anyone: its ports are matched to the source's, then judged."""
