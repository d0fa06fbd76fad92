// An exported policy with its memory, for a fixed number of environments. Link one of the two backends.
//
//     auto policy = load_policy("bundle/policy.onnx");
//     std::copy(obs.begin(), obs.end(), policy->port("obs").data<float>());
//     policy->step();
//     const float* action = policy->port("action").data<float>();
//     policy->reset();  // when the episode ends
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

// The entry of a model file that lists its ports.
inline constexpr const char* SPEC_KEY = "policyport.json";

template <class T> inline constexpr const char* dtype_of = nullptr;
template <> inline constexpr const char* dtype_of<float> = "float32";
template <> inline constexpr const char* dtype_of<double> = "float64";
template <> inline constexpr const char* dtype_of<std::int64_t> = "int64";
template <> inline constexpr const char* dtype_of<std::uint8_t> = "uint8";
template <> inline constexpr const char* dtype_of<bool> = "bool";

// One input or output, and its buffer. `shape` starts with the batch.
struct Port {
    std::string name, dtype;
    std::vector<std::int64_t> shape;
    std::size_t row_size = 1;
    std::vector<unsigned char> bytes;

    Port(const nlohmann::json& spec, std::size_t batch)
        : name(spec.at("name")), dtype(spec.at("dtype")), shape{static_cast<std::int64_t>(batch)} {
        static const std::map<std::string, std::size_t> widths{
            {"float32", 4}, {"float64", 8}, {"int64", 8}, {"uint8", 1}, {"bool", 1}};
        for (std::int64_t size : spec.at("shape")) {
            shape.push_back(size);
            row_size *= static_cast<std::size_t>(size);
        }
        bytes.resize(batch * row_size * widths.at(dtype));
    }

    template <class T> T* data() {
        if (dtype != dtype_of<T>) throw std::invalid_argument("the port " + name + " is " + dtype);
        return reinterpret_cast<T*>(bytes.data());
    }
};

class Policy {
  public:
    virtual ~Policy() = default;

    // Reads the input ports, fills the output ports, and keeps the new memory for the next step.
    void step() {
        run();
        if (Port* state = find("state")) std::ranges::copy(port("next_state").bytes, state->bytes.begin());
    }

    // A row of zeros in `state` starts an episode.
    void reset(std::size_t row) {
        if (row >= batch) throw std::out_of_range("there is no row " + std::to_string(row));
        if (Port* state = find("state")) std::fill_n(state->data<float>() + row * state->row_size, state->row_size, 0.f);
    }

    void reset() {
        for (std::size_t row = 0; row < batch; row++) reset(row);
    }

    Port* find(const std::string& name) {
        for (auto* ports : {&inputs, &outputs})
            for (Port& port : *ports)
                if (port.name == name) return &port;
        return nullptr;
    }

    Port& port(const std::string& name) {
        if (Port* found = find(name)) return *found;
        throw std::invalid_argument("this policy has no port " + name);
    }

    nlohmann::json spec;
    std::size_t batch = 0;
    // Backends hold pointers into these buffers: write to them, and never resize them.
    std::vector<Port> inputs, outputs;

  protected:
    void open_ports(const std::string& spec_json, std::size_t rows) {
        if (spec_json.empty()) throw std::runtime_error("the model file was not written by policyport");
        spec = nlohmann::json::parse(spec_json);
        batch = rows;
        for (const auto& port : spec.at("inputs")) inputs.emplace_back(port, batch);
        for (const auto& port : spec.at("outputs")) outputs.emplace_back(port, batch);
    }

    virtual void run() = 0;
};

// Defined by the backend: the file of a bundle that it runs, and how to load one.
extern const char* const MODEL_FILE;
std::unique_ptr<Policy> load_policy(const std::filesystem::path& model_file, std::size_t batch = 1);
