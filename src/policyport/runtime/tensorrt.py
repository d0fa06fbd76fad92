"""TensorRT, through ONNX Runtime's provider. Operators that it lacks run on the CUDA provider."""

import os

from policyport.contract.bundle import Artifact
from policyport.contract.errors import BackendUnavailable
from policyport.contract.manifest import FORMAT_FILES
from policyport.runtime.onnx_cuda import GpuRunner, cuda_provider
from policyport.runtime.runner import Placement, Runner


def load(artifact: Artifact, placement: Placement) -> Runner:
    # TensorRT builds with TF32 by default, and the provider has no option for it: only NVIDIA's variable helps.
    if not placement.tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
        raise BackendUnavailable(
            "TensorRT computes in TF32 unless the process starts with NVIDIA_TF32_OVERRIDE=0. "
            "Set that variable, or ask for TF32."
        )
    providers = [("TensorrtExecutionProvider", {"device_id": placement.gpu_index}), cuda_provider(placement)]
    return GpuRunner(artifact.read(FORMAT_FILES["onnx"]), placement, providers, "tensorrt")
