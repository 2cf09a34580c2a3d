#include "module.h"

#include "llama.h"
#include "omni-impl.h"

#include <atomic>
#include <stdexcept>

namespace {

std::atomic<op_log> log_sink{nullptr};
thread_local std::string complaint;

}  // namespace

void on_log(ggml_log_level level, const char * text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR && complaint.empty()) complaint = text;
    if (op_log sink = log_sink) sink(text);
}

void require(bool holds, const char * problem) {
    if (!holds) throw std::runtime_error(complaint.empty() ? problem : problem + (": " + complaint));
}

op_error guarded(const std::function<void()> & work) noexcept {
    thread_local char cause[512];
    try {
        complaint.clear();
        work();
        return nullptr;
    } catch (const std::exception & error) {
        snprintf(cause, sizeof cause, "%s", error.what());
        return cause;
    } catch (...) {
        return "an unknown C++ exception";
    }
}

void op_module::place(const char * device_name, int thread_count) {
    device = ggml_backend_dev_by_name(device_name);
    threads = thread_count;
    require(device != nullptr, "no such device");
    bind();
}

void op_module::bind() const {
    // ggml has no call for this, but CANN and CUDA both make a device current before they report its memory.
    thread_local ggml_backend_dev_t bound = nullptr;
    if (on_cpu() || bound == device) return;
    size_t free, total;
    ggml_backend_dev_memory(device, &free, &total);
    bound = device;
}

void op_module::require_own_device(const std::string & backend_name) const {
    require(backend_name == device_name(), ("it was put on " + backend_name + ", not " + device_name()).c_str());
}

op_error op_start(op_log log, const char ** facts) {
    return guarded([&] {
        log_sink = log;
        llama_log_set(on_log, nullptr);
        g_logger_state.log_callback = on_log;  // the encoders' own
        llama_backend_init();
        thread_local std::string text;
        text = ggml_version();
        for (size_t index = 0; index < ggml_backend_dev_count(); index++) {
            ggml_backend_dev_t device = ggml_backend_dev_get(index);
            text += std::string("\n") + ggml_backend_dev_name(device) + "\t" + ggml_backend_dev_description(device);
        }
        *facts = text.c_str();
    });
}

op_error op_close(op_module * module) {
    return use<op_module>(module, [](op_module & self) { delete &self; });
}
