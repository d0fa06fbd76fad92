// The ONNX Runtime backend, on one CPU thread. Buffers are bound once, so a step copies no input or output.
#include <onnxruntime_cxx_api.h>

#include <cstdlib>

#include "policy.hpp"

namespace {

Ort::Env& environment() {
    static Ort::Env env = [] {
#ifndef _WIN32
        setenv("ORT_DISABLE_TELEMETRY", "1", 0);  // Recent releases report usage unless this is set first.
#endif
        Ort::Env made(ORT_LOGGING_LEVEL_ERROR, "policy");
        made.DisableTelemetryEvents();
        return made;
    }();
    return env;
}

Ort::SessionOptions one_thread() {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    return options;
}

Ort::Value view(Port& port) {
    static const std::map<std::string, ONNXTensorElementDataType> types{
        {"float32", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT}, {"float64", ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},
        {"int64", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},   {"uint8", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8},
        {"bool", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL}};
    const auto cpu = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    return Ort::Value::CreateTensor(cpu, port.bytes.data(), port.bytes.size(), port.shape.data(), port.shape.size(),
                                    types.at(port.dtype));
}

class OnnxPolicy final : public Policy {
  public:
    OnnxPolicy(const std::filesystem::path& path, std::size_t rows) : session(open(path)), binding(session) {
        Ort::AllocatorWithDefaultOptions allocator;
        const auto entry = session.GetModelMetadata().LookupCustomMetadataMapAllocated(SPEC_KEY, allocator);
        open_ports(entry ? entry.get() : "", rows);
        for (Port& port : inputs) binding.BindInput(port.name.c_str(), view(port));
        for (Port& port : outputs) binding.BindOutput(port.name.c_str(), view(port));
    }

  private:
    static Ort::Session open(const std::filesystem::path& path) {
        Ort::Env& env = environment();
        return Ort::Session(env, path.c_str(), one_thread());
    }

    void run() override { session.Run(run_options, binding); }

    Ort::Session session;
    Ort::IoBinding binding;
    Ort::RunOptions run_options;
};

}  // namespace

const char* const MODEL_FILE = "policy.onnx";

std::unique_ptr<Policy> load_policy(const std::filesystem::path& model_file, std::size_t batch) {
    return std::make_unique<OnnxPolicy>(model_file, batch);
}
