// The LibTorch backend, on one CPU thread. The module takes the input ports in order and returns a tuple.
#include <ATen/Parallel.h>
#include <torch/script.h>

#include "policy.hpp"

namespace {

at::Tensor view(Port& port) {
    static const std::map<std::string, at::ScalarType> types{{"float32", at::kFloat}, {"float64", at::kDouble},
                                                             {"int64", at::kLong},    {"uint8", at::kByte},
                                                             {"bool", at::kBool}};
    return at::from_blob(port.bytes.data(), port.shape, types.at(port.dtype));
}

class TorchPolicy final : public Policy {
  public:
    TorchPolicy(const std::filesystem::path& path, std::size_t rows) {
        at::set_num_threads(1);
        torch::jit::ExtraFilesMap extra{{SPEC_KEY, ""}};
        module = torch::jit::load(path.string(), at::kCPU, extra);
        open_ports(extra[SPEC_KEY], rows);
        for (Port& port : inputs) arguments.emplace_back(view(port));
        for (Port& port : outputs) results.push_back(view(port));
    }

  private:
    void run() override {
        const c10::InferenceMode no_gradients;
        const auto made = module.forward(arguments).toTuple();
        for (std::size_t index = 0; index < results.size(); index++)
            results[index].copy_(made->elements()[index].toTensor());
    }

    torch::jit::Module module;
    std::vector<torch::jit::IValue> arguments;
    std::vector<at::Tensor> results;
};

}  // namespace

const char* const MODEL_FILE = "policy.pt";

std::unique_ptr<Policy> load_policy(const std::filesystem::path& model_file, std::size_t batch) {
    return std::make_unique<TorchPolicy>(model_file, batch);
}
