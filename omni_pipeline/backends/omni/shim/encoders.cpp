#include "module.h"

#include "audition.h"
#include "vision.h"

#include <cstdlib>

namespace {

struct Vision : op_module {
    vision_ctx * context = nullptr;
    ~Vision() override { vision_free(context); }
};

struct Audio : op_module {
    audition_ctx * context = nullptr;
    ~Audio() override { audition_free(context); }
};

}  // namespace

op_error op_vision_open(op_module ** module, const char * device, int threads, const char * path) {
    return open_module<Vision>(module, device, threads, [&](Vision & self) {
        if (!self.on_cpu()) setenv("Omni_BACKEND_DEVICE", device, 1);  // the only way to choose one
        self.context = vision_init(path, {!self.on_cpu(), GGML_LOG_LEVEL_INFO, nullptr});
        require(self.context != nullptr, "cannot load it");
    });
}

op_error op_vision_encode(op_module * module, op_floats pixels, op_floats embeddings) {
    return use<Vision>(module, [&](Vision & self) {
        const int64_t size = int64_t(vision_n_output_tokens(self.context)) * vision_n_mmproj_embd(self.context);
        require(pixels.shape[3] == 3 && size == elements(embeddings), "the arrays have unexpected sizes");
        vision_image_f32 image{int(pixels.shape[2]), int(pixels.shape[1]), to_vector(pixels)};
        require(vision_image_encode(self.context, self.threads, &image, embeddings.data), "cannot encode the picture");
    });
}

op_error op_audio_open(op_module ** module, const char * device, int threads, const char * path) {
    return open_module<Audio>(module, device, threads, [&](Audio & self) {
        if (!self.on_cpu()) setenv("MTMD_BACKEND_DEVICE", device, 1);
        self.context = audition_init(path, {!self.on_cpu(), GGML_LOG_LEVEL_INFO});
        require(self.context != nullptr, "cannot load it");
    });
}

op_error op_audio_encode(op_module * module, op_floats mel, op_floats embeddings) {
    return use<Audio>(module, [&](Audio & self) {
        audition_audio_f32 chunk{int(mel.shape[3]), int(mel.shape[2]), to_vector(mel)};
        const int64_t rows = audition_n_output_tokens(self.context, &chunk);
        require(rows * audition_n_mmproj_embd(self.context) == elements(embeddings), "the arrays have unexpected sizes");
        require(audition_audio_encode(self.context, self.threads, &chunk, embeddings.data), "cannot encode the sound");
    });
}

op_error op_audio_reset(op_module * module) {
    return use<Audio>(module, [](Audio & self) { audition_whisper_clear_kv_cache(self.context); });
}
