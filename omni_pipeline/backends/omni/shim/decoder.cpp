#include "module.h"

#include "llama-cpp.h"

#include <algorithm>

namespace {

struct Decoder : op_module {
    llama_model_ptr model;
    llama_context_ptr context;
    bool gives_hidden = false;

    int width() const { return llama_model_n_embd(model.get()); }
    const llama_vocab * vocabulary() const { return llama_model_get_vocab(model.get()); }
    llama_memory_t memory() const { return llama_get_memory(context.get()); }

    // Positions follow on from the cache.
    void decode(float * rows, int count, bool output, bool hidden) {
        std::vector<int8_t> outputs(count);
        outputs.back() = output;
        llama_batch batch{};
        batch.n_tokens = count;
        batch.embd = rows;
        batch.logits = outputs.data();
        if (hidden != gives_hidden) llama_set_embeddings(context.get(), gives_hidden = hidden);
        require(llama_decode(context.get(), batch) == 0, "cannot decode");
        llama_synchronize(context.get());  // so that a stage's time covers the device's work
    }
};

}  // namespace

op_error op_decoder_open(op_module ** module, const char * device, int threads, const char * path,
                         int context, int micro_batch, int cache_type, int layers, int flash_attention) {
    return open_module<Decoder>(module, device, threads, [&](Decoder & self) {
        ggml_backend_dev_t devices[] = {self.on_cpu() ? nullptr : self.device, nullptr};
        llama_model_params weights = llama_model_default_params();
        weights.devices = devices;
        weights.n_gpu_layers = self.on_cpu() ? 0 : layers;
        self.model.reset(llama_model_load_from_file(path, weights));
        require(self.model != nullptr, "cannot load it");

        llama_context_params params = llama_context_default_params();
        params.n_ctx = context;
        params.n_batch = params.n_ubatch = micro_batch;
        params.type_k = params.type_v = ggml_type(cache_type);
        params.n_threads = params.n_threads_batch = threads;
        params.pooling_type = LLAMA_POOLING_TYPE_NONE;
        params.flash_attn_type = flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
        params.offload_kqv = params.op_offload = !self.on_cpu();
        self.context.reset(llama_init_from_model(self.model.get(), params));
        require(self.context != nullptr, "cannot make a context of that size");
    });
}

op_error op_decoder_tokenize(op_module * module, const char * text, int bytes, op_ints tokens, int * count) {
    return use<Decoder>(module, [&](Decoder & self) {
        *count = llama_tokenize(self.vocabulary(), text, bytes, tokens.data, elements(tokens), false, false);
        require(*count >= 0, "cannot tokenize the text");
    });
}

op_error op_decoder_feed(op_module * module, op_floats rows, int logits, int hidden) {
    return use<Decoder>(module, [&](Decoder & self) {
        require(rows.shape[3] == self.width() && elements(rows) > 0, "the rows have an unexpected size");
        // While hidden states are on, every row of a batch pays for the output head.
        const int64_t bulk = rows.shape[2] - (hidden ? 1 : 0), batch = llama_n_batch(self.context.get());
        for (int64_t start = 0; start < bulk; start += batch) {
            const int64_t end = std::min(start + batch, bulk);
            self.decode(rows.data + start * self.width(), end - start, logits && end == rows.shape[2], false);
        }
        if (hidden) self.decode(rows.data + bulk * self.width(), 1, true, true);
    });
}

op_error op_decoder_logits(op_module * module, op_floats logits) {
    return use<Decoder>(module, [&](Decoder & self) {
        copy_out(llama_get_logits_ith(self.context.get(), -1), llama_vocab_n_tokens(self.vocabulary()), logits);
    });
}

op_error op_decoder_hidden(op_module * module, op_floats hidden) {
    return use<Decoder>(module, [&](Decoder & self) {
        copy_out(llama_get_embeddings_ith(self.context.get(), -1), self.width(), hidden);
    });
}

op_error op_decoder_forget(op_module * module, int first, int count) {
    return use<Decoder>(module, [&](Decoder & self) {
        require(llama_memory_seq_rm(self.memory(), 0, first, first + count), "cannot evict those positions");
        llama_memory_seq_add(self.memory(), 0, first + count, -1, -count);
    });
}

op_error op_decoder_reset(op_module * module) {
    // The data go too, or a NaN would outlive its conversation.
    return use<Decoder>(module, [](Decoder & self) { llama_memory_clear(self.memory(), true); });
}
