"""The runtimes that native code races, each set up as an expert would: one thread, float32, fixed shapes.

Each function returns an `act` for one batch size, or None where the peer does not apply. Unlike ours, these
check no input. What is slow to build is kept in `work`.
"""

import ctypes
import importlib.util
import io
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
import torch

from policyport.contract.manifest import FORMAT_FILES
from policyport.export.program import example_tensors
from policyport.runtime.binding import Binding
from policyport.runtime.torchscript import without_deprecation_notices

HERE = Path(__file__).parent
GCC = ["gcc", "-O3", "-march=native", "-fPIC"]


def bare_act(binding, run, action):
    """Copies the arguments into `binding`, runs, keeps the state, and returns a copy of `action`."""
    inputs, copy = binding.inputs, action.copy
    if list(inputs) == ["obs"]:
        buffer = inputs["obs"]

        def act(obs):
            buffer[...] = obs
            run()
            return copy()

        return act
    state, following = inputs.get("state"), binding.outputs.get("next_state")

    def act_with_more(obs, reward=None, mask=None):
        if type(obs) is dict:
            for key, value in obs.items():
                inputs["obs." + key][...] = value
        else:
            inputs["obs"][...] = obs
        if reward is not None:
            inputs["reward"][...] = reward
        if mask is not None:
            inputs["mask"][...] = mask
        run()
        if state is not None:
            state[...] = following
        return copy()

    return act_with_more


def first_output(binding):
    return next(iter(binding.outputs.values()))


def onnx_runtime(bundle, batch, work):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    options.add_free_dimension_override_by_name("batch", batch)
    session = onnxruntime.InferenceSession(bundle.read(FORMAT_FILES["onnx"]), options, ["CPUExecutionProvider"])
    binding, bound = Binding(bundle.spec, batch), session.io_binding()
    for bind, arrays in ((bound.bind_input, binding.inputs), (bound.bind_output, binding.outputs)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    return bare_act(binding, partial(session.run_with_iobinding, bound), first_output(binding))


def openvino(bundle, batch, work):
    import openvino as ov

    core, binding = ov.Core(), Binding(bundle.spec, batch)
    model = core.read_model(bundle.read(FORMAT_FILES["onnx"]), b"")
    if not (batch == 1 and bundle.name.startswith("option_critic")):  # OpenVINO 2026.5.1 crashes on these.
        model.reshape({name: array.shape for name, array in binding.inputs.items()})
    # It would otherwise compute in bfloat16 where the processor can.
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = core.compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY", **settings}).create_infer_request()
    for name, array in (binding.inputs | binding.outputs).items():
        request.set_tensor(name, ov.Tensor(array, shared_memory=True))
    infer = super(ov.InferRequest, request).infer  # The Python wrapper spends longer than a small model does.
    return bare_act(binding, partial(infer, {}, True, False), first_output(binding))


def _torch_act(bundle, batch, step):
    """`step` takes the list of input tensors. Only the state is copied: the action is already a new tensor."""
    binding, names = Binding(bundle.spec, batch), bundle.spec.output_names
    tensors, results = [torch.from_numpy(array) for array in binding.inputs.values()], [None]
    following = binding.outputs.get("next_state")

    class Latest:
        def copy(self):
            return results[0].numpy()

    def run():
        results[:] = step(tensors)
        if following is not None:
            following[...] = results[names.index("next_state")].numpy()

    return bare_act(binding, run, Latest())


def torchscript(bundle, batch, work):
    if not bundle.has(FORMAT_FILES["torchscript"]):
        return None
    with without_deprecation_notices():
        module = torch.jit.load(io.BytesIO(bundle.read(FORMAT_FILES["torchscript"])))
        forward = torch.jit.optimize_for_inference(module).forward
    return _torch_act(bundle, batch, lambda tensors: forward(*tensors))


def aot_inductor(bundle, batch, work):
    """One build for a single row, and one for every larger batch."""
    if not bundle.has(FORMAT_FILES["pt2"]):
        return None
    package = work / f"inductor-{'single' if batch == 1 else 'batch'}.pt2"
    if not package.exists():
        program = torch.export.load(io.BytesIO(bundle.read(FORMAT_FILES["pt2"])))
        if batch == 1:
            program = torch.export.export(program.module(), tuple(x[:1] for x in example_tensors(bundle.spec)))
        unfinished = package.with_name("partial.pt2")
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(unfinished), inductor_configs={"freezing": True}
        )
        unfinished.rename(package)
    return _torch_act(bundle, batch, torch._inductor.aoti_load_package(str(package)).loader.run)


def _emx_module(bundle, batch, work):
    """Dense policies at batch 1: one observation in, one action out."""
    spec = bundle.spec
    if batch > 1 or spec.input_names != ["obs"] or len(spec.outputs) > 1 or len(spec.inputs[0].shape) > 1:
        return None
    library, source, weights = work / "model.so", work / "model.c", work / "model.bin"
    if not source.exists():
        generate = [sys.executable, "-m", "emx_onnx_cgen", "compile", bundle.path / FORMAT_FILES["onnx"], source]
        settings = ["--model-name=model", "--input-dim=obs:0=1", "--large-temp-threshold=0"]
        subprocess.run([*generate, *settings], check=True, capture_output=True)
    if not library.exists():
        action, code = spec.outputs[0], work / "model.o"
        flags = [f'-DSOURCE="{source.resolve()}"', f"-DACTION_SIZE={action.size}"]
        flags += [f"-DACTION_TYPE=NPY_{action.dtype.upper()}", *["-DWEIGHTS_IN_FILE"] * weights.exists()]
        flags += [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}", "-fvisibility=hidden"]
        subprocess.run([*GCC, "-ffast-math", *flags, "-c", HERE / "race_native_emx.c", "-o", code], check=True)
        # Linking with -ffast-math would change the floating-point mode of this whole process.
        subprocess.run(["gcc", "-shared", code, "-lm", "-o", library], check=True)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("emx", library.resolve()))
    module.load(str(weights))
    return module


def emx_extension(bundle, batch, work):
    module = _emx_module(bundle, batch, work)
    return module and module.act


def emx_ctypes(bundle, batch, work):
    module, binding = _emx_module(bundle, batch, work), Binding(bundle.spec, batch)
    if not module:
        return None
    ports = [ctypes.c_void_p(array.ctypes.data) for array in (binding.inputs["obs"], first_output(binding))]
    return bare_act(binding, partial(ctypes.PyDLL(module.__file__).run_model, *ports), first_output(binding))


RUNTIMES = {"ORT bound": onnx_runtime, "TorchScript": torchscript, "AOTInductor": aot_inductor, "OpenVINO": openvino}
GENERATED_C = {"emx, ctypes": emx_ctypes, "emx, extension": emx_extension}
PEERS = RUNTIMES | GENERATED_C
