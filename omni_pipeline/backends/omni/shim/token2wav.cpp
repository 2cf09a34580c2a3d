// The flow is driven one level below Token2Mel, which falls back to the CPU unasked, forgets its thread count, and
// reads the voice's file and rebuilds its graphs at every restart.
#include "module.h"

#include "ggml-cpu.h"
#include "token2wav/token2wav-impl.h"

#include <algorithm>
#include <array>

namespace {

using Bytes = std::vector<uint8_t>;

constexpr float EPSILON = 1e-12f;

// Token2Wav's name for a device: CANN1 and CUDA1 are both gpu:1.
std::string short_name(const op_module & module) {
    const std::string name = module.device_name();
    return module.on_cpu() ? "cpu" : "gpu:" + name.substr(name.find_last_not_of("0123456789") + 1);
}

void keep(const op_floats & array, int axes, Bytes & bytes, std::vector<int64_t> & ggml_shape) {
    bytes.assign(reinterpret_cast<uint8_t *>(array.data), reinterpret_cast<uint8_t *>(array.data + elements(array)));
    ggml_shape.assign(std::rbegin(array.shape), std::rbegin(array.shape) + axes);
}

struct Flow : op_module {
    omni::flow::flowGGUFModelRunner runner;
    omni::flow::flowStreamCacheHost prompt;
    std::vector<float> speaker;
    std::vector<ggml_tensor *> caches, epsilons;
    ggml_tensor * noise[2] = {};  // of the ordinary graph, and of the final one

    // What each cache holds at the start of a turn.
    std::array<const Bytes *, 4> prompt_caches() const {
        return {&prompt.conformer_cnn_cache, &prompt.conformer_att_cache, &prompt.estimator_cnn_cache,
                &prompt.estimator_att_cache};
    }

    // Two inputs would make speech depend on all earlier speech, so we fill them ourselves. The runner draws its noise
    // from one generator for the whole process, and never writes the epsilon of the speaker vector's norm.
    void take_over_inputs() {
        // The session is private and opaque. build.py checks that it starts with its context.
        ggml_context * context = *reinterpret_cast<ggml_context **>(runner.sess_.get());
        for (int final : {0, 1}) {
            noise[final] = ggml_get_tensor(context, final ? "fm_cfm_noise_chunk1" : "fm_cfm_noise_chunk0");
            require(noise[final] != nullptr, "another revision: the flow's graphs have no noise input");
            ggml_set_name(noise[final], "noise");  // the runner finds it by name
        }
        std::vector<ggml_tensor *> found;
        epsilons.clear();
        for (auto * tensor = ggml_get_first_tensor(context); tensor; tensor = ggml_get_next_tensor(context, tensor)) {
            if (tensor->op != GGML_OP_NONE || !tensor->data) continue;
            if (tensor->flags & GGML_TENSOR_FLAG_OUTPUT) found.push_back(tensor);
            if (ggml_nelements(tensor) == 1) epsilons.push_back(tensor);
        }
        const auto due = prompt_caches();
        const auto fits = [](ggml_tensor * cache, const Bytes * bytes) { return ggml_nbytes(cache) == bytes->size(); };
        require(std::equal(found.begin(), found.end(), due.begin(), due.end(), fits) && epsilons.size() <= 2,
                "another revision: the flow's graphs have other inputs");
        caches = found;
    }
};

struct Vocoder : op_module {
    omni::vocoder::voc_hg2_model model;
};

}  // namespace

op_error op_flow_open(op_module ** module, const char * device, int threads,
                      const char * encoder, const char * flow_matching, const char * flow_extra) {
    return open_module<Flow>(module, device, threads, [&](Flow & self) {
        require(self.runner.load_from_gguf(encoder, flow_matching, flow_extra, short_name(self)), "cannot load it");
        self.require_own_device(self.runner.backend_name());
        self.runner.set_num_threads(threads);
        self.runner.set_export_caches_to_host(false);
    });
}

op_error op_flow_voice(op_module * module, int steps, op_floats speaker, op_floats encoder_history,
                       op_floats encoder_attention, op_floats dit_history, op_floats dit_attention) {
    return use<Flow>(module, [&](Flow & self) {
        require(elements(speaker) == omni::flow::Token2Mel::kSpkDim, "the speaker vector has an unexpected size");
        self.caches.clear();
        self.runner.reset_stream();  // the graphs are built for one prompt length
        auto & prompt = self.prompt;
        prompt.n_timesteps = steps;
        keep(encoder_history, 3, prompt.conformer_cnn_cache, prompt.conformer_cnn_ne);
        keep(encoder_attention, 4, prompt.conformer_att_cache, prompt.conformer_att_ne);
        keep(dit_history, 4, prompt.estimator_cnn_cache, prompt.estimator_cnn_ne);
        keep(dit_attention, 4, prompt.estimator_att_cache, prompt.estimator_att_ne);
        self.speaker = to_vector(speaker);
        require(self.runner.init_from_host_caches(prompt, speaker.data, 1, steps, 1), "cannot start from this voice");
        self.take_over_inputs();
    });
}

op_error op_flow_run(op_module * module, op_ints codes, op_floats noise, int final, op_floats mel) {
    return use<Flow>(module, [&](Flow & self) {
        require(!self.caches.empty(), "the flow has no voice");
        ggml_tensor * start = self.noise[final != 0];
        require(ggml_nelements(start) == elements(noise), "the noise has an unexpected size");
        ggml_backend_tensor_set(start, noise.data, 0, ggml_nbytes(start));
        for (ggml_tensor * tensor : self.epsilons) ggml_backend_tensor_set(tensor, &EPSILON, 0, sizeof EPSILON);
        std::vector<float> result;
        omni::flow::flowStreamCacheHost unused;
        require(self.runner.inference_chunk(codes.data, 1, elements(codes), self.speaker.data(), self.speaker.size(),
                                            final, self.prompt, self.prompt.n_timesteps, 1, result, unused),
                "cannot run the flow");
        copy_out(result.data(), result.size(), mel);
    });
}

op_error op_flow_reset(op_module * module) {
    return use<Flow>(module, [](Flow & self) {
        for (size_t index = 0; index < self.caches.size(); index++) {
            const Bytes & bytes = *self.prompt_caches()[index];
            ggml_backend_tensor_set(self.caches[index], bytes.data(), 0, bytes.size());
        }
    });
}

op_error op_vocoder_open(op_module ** module, const char * device, int threads, const char * path) {
    return open_module<Vocoder>(module, device, threads, [&](Vocoder & self) {
        // The loader ignores a count of 1, and prints any other.
        require(self.model.voc_hg2_model_init_from_gguf(path, short_name(self), 1), "cannot load it");
        self.require_own_device(ggml_backend_name(self.model.backend));
        if (self.on_cpu()) ggml_backend_cpu_set_n_threads(self.model.backend, threads);
    });
}

op_error op_vocoder_run(op_module * module, op_floats mel, op_floats source_tail, op_floats wave, op_floats source) {
    return use<Vocoder>(module, [&](Vocoder & self) {
        require(elements(source_tail) <= elements(source), "the window is shorter than the source's tail");
        std::vector<float> samples, excitation;
        int64_t length;
        const omni::vocoder::voc_hg2_runner runner{&self.model};
        require(runner.voc_hg2_runner_eval_stream(to_vector(mel), mel.shape[3], to_vector(source_tail),
                                                  elements(source_tail), samples, length, excitation, length),
                "cannot run the vocoder");
        copy_out(samples.data(), samples.size(), wave);
        copy_out(excitation.data(), excitation.size(), source);
    });
}
