// Runs the recorded episodes of bundles, on the machine and with the runtime that will serve them.
//
//     replay_onnxruntime BUNDLE...
//     replay_libtorch BUNDLE...
//
// Exit status: 0 if every step matches, 1 if one does not, 2 if a bundle cannot be used.
#include <cmath>
#include <fstream>
#include <iostream>
#include <sstream>

#include "../c/npz.h"
#include "policy.hpp"

namespace {

struct Mismatch : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// vectors.npz. Every array has the steps on its first axis.
class Recording {
  public:
    explicit Recording(const std::filesystem::path& path) {
        std::ifstream file(path, std::ios::binary);
        archive.assign(std::istreambuf_iterator<char>(file), {});
        const span first = array("first");
        // The array's header ends with its shape, "(steps, batch)".
        const std::string header(archive.c_str(), reinterpret_cast<const char*>(first.data));
        if (std::sscanf(header.c_str() + header.rfind('(') + 1, "%zu, %zu", &steps, &batch) != 2 || !first.size ||
            steps * batch != first.size)
            throw std::runtime_error("vectors.npz holds no steps");
    }

    template <class T> std::vector<T> at(const std::string& name, std::size_t step, std::size_t count) const {
        const span whole = array(name);
        if (whole.size != steps * count * sizeof(T)) throw std::runtime_error("vectors.npz does not fit " + name);
        std::vector<T> values(count);
        memcpy(values.data(), whole.data + step * count * sizeof(T), count * sizeof(T));
        return values;
    }

    std::size_t steps = 0, batch = 0;

  private:
    span array(const std::string& name) const {
        const span found =
            npz_find({reinterpret_cast<const unsigned char*>(archive.data()), archive.size()}, "", name.c_str());
        if (!found.data) throw std::runtime_error("vectors.npz is missing or has no " + name);
        return found;
    }

    std::string archive;
};

// True for each row whose answer is certain. At a near-tie of the two best choices, either is right.
std::vector<bool> certain_rows(Policy& policy, const Recording& recording, std::size_t step) {
    std::vector<bool> certain;
    for (auto excused : recording.at<std::uint8_t>("excused", step, policy.batch)) certain.push_back(!excused);
    if (policy.spec.at("choices").empty() || policy.spec.at("scores").is_null()) return certain;
    const std::size_t width = Port(policy.spec["scores"], 1).row_size;
    const auto scores = recording.at<float>("scores", step, policy.batch * width);
    const auto bounds = recording.at<float>("bound.scores", step, width);
    const Port* mask = policy.find("mask");
    for (std::size_t row = 0, index = 0; row < policy.batch; row++) {
        for (std::size_t size : policy.spec["choices"]) {
            std::vector<float> allowed;
            for (const std::size_t end = index + size; index < end; index++)
                if (!mask || mask->bytes[index]) allowed.push_back(scores[index]);
            std::ranges::sort(allowed, std::greater());
            if (allowed.size() > 1 && allowed[0] - allowed[1] <= 2 * bounds[(index - 1) % width]) certain[row] = false;
        }
    }
    return certain;
}

template <class T>
void compare(Port& port, const Recording& recording, std::size_t step, const std::vector<bool>& rows,
             const std::vector<float>& bounds) {
    const auto wanted = recording.at<T>(port.name, step, recording.batch * port.row_size);
    const T* found = port.data<T>();
    for (std::size_t index = 0; index < wanted.size(); index++) {
        const std::size_t row = index / port.row_size, element = index % port.row_size;
        if (!rows[row] || std::abs(double(found[index]) - double(wanted[index])) <= bounds[element]) continue;
        std::ostringstream text;
        text.precision(8);
        text << "step " << step << ", row " << row << ": " << port.name << '[' << element << "] is " << found[index]
             << ", and should be " << wanted[index];
        throw Mismatch(text.str());
    }
}

// Returns how many rows were judged.
std::size_t replay(const std::filesystem::path& bundle) {
    const Recording recording(bundle / "vectors.npz");
    const auto policy = load_policy(bundle / MODEL_FILE, recording.batch);
    std::vector<bool> certain;
    std::size_t judged = 0;
    for (std::size_t step = 0; step < recording.steps; step++) {
        const auto first = recording.at<std::uint8_t>("first", step, recording.batch);
        for (std::size_t row = 0; row < recording.batch; row++)
            if (first[row]) policy->reset(row);
        if (Port* state = policy->find("state"); state && step > 0) {
            // The carried memory and the recorded one may each be a bound from the truth.
            auto bounds = recording.at<float>("bound.next_state", step - 1, state->row_size);
            for (float& bound : bounds) bound *= 2;
            compare<float>(*state, recording, step, certain, bounds);
        }
        // This takes the recorded memory too: rounding grows over an episode, and the bounds are for one step.
        for (Port& port : policy->inputs)
            std::ranges::copy(recording.at<unsigned char>(port.name, step, port.bytes.size()), port.bytes.begin());
        policy->step();

        certain = certain_rows(*policy, recording, step);
        for (Port& port : policy->outputs) {
            if (port.dtype == "float32")
                compare<float>(port, recording, step, certain,
                               recording.at<float>("bound." + port.name, step, port.row_size));
            else
                compare<std::int64_t>(port, recording, step, certain, std::vector<float>(port.row_size));
        }
        judged += static_cast<std::size_t>(std::ranges::count(certain, true));
    }
    if (!judged) throw std::runtime_error("no recorded step can be judged");
    return judged;
}

}  // namespace

int main(int argc, char** argv) {
    if (argc < 2) {
        std::cerr << "usage: " << argv[0] << " BUNDLE...\n";
        return 2;
    }
    int status = 0;
    for (const char* bundle : std::vector(argv + 1, argv + argc)) {
        try {
            const std::size_t judged = replay(bundle);
            std::cout << bundle << ": passed, " << judged << " steps\n";
        } catch (const Mismatch& mismatch) {
            std::cout << bundle << ": FAILED at " << mismatch.what() << '\n';
            status = std::max(status, 1);
        } catch (const std::exception& error) {
            std::cerr << bundle << ": error: " << error.what() << '\n';
            status = 2;
        }
    }
    return status;
}
