// What every module shares: its device, and the wall that exceptions do not cross.
#pragma once

#include "shim.h"

#include "ggml-backend.h"

#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

struct op_module {
    ggml_backend_dev_t device = nullptr;
    int threads = 1;

    virtual ~op_module() = default;

    void place(const char * device_name, int thread_count);
    void bind() const;
    bool on_cpu() const { return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU; }
    const char * device_name() const { return ggml_backend_dev_name(device); }

    // Token2Wav takes another device, or the CPU, when it cannot have the one that it was asked for.
    void require_own_device(const std::string & backend_name) const;
};

void on_log(ggml_log_level level, const char * text, void *);

// Throws `problem`, with the library's first complaint during this call if it made one.
void require(bool holds, const char * problem);

op_error guarded(const std::function<void()> & work) noexcept;

template <class Module, class Load>
op_error open_module(op_module ** opened, const char * device, int threads, Load load) noexcept {
    return guarded([&] {
        auto module = std::make_unique<Module>();
        module->place(device, threads);
        load(*module);
        *opened = module.release();
    });
}

template <class Module, class Work>
op_error use(op_module * module, Work work) noexcept {
    return guarded([&] {
        module->bind();
        work(static_cast<Module &>(*module));
    });
}

template <class Array>
int64_t elements(const Array & array) {
    return array.shape[0] * array.shape[1] * array.shape[2] * array.shape[3];
}

inline std::vector<float> to_vector(const op_floats & array) {
    return {array.data, array.data + elements(array)};
}

inline void copy_out(const float * values, int64_t count, const op_floats & output) {
    require(values != nullptr, "there is no result to read");
    require(count == elements(output), "the result has an unexpected size");
    std::memcpy(output.data, values, count * sizeof(float));
}
