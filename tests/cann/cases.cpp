// `cases NAME` drives ggml-cann into one fault. A case has a process of its own, because most failures are aborts.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cann.h>

#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

using Floats = std::vector<float>;

static ggml_context * ctx;
static ggml_backend_t backend;
static const Floats   numbers = { 1, 2, 3, 4 };

static Floats read(const ggml_tensor * tensor) {
    Floats values(ggml_nelements(tensor));
    ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
    return values;
}

static void write(ggml_tensor * tensor, const Floats & values) {
    std::vector<ggml_fp16_t> halves(values.size());
    ggml_fp32_to_fp16_row(values.data(), halves.data(), values.size());
    const void * data = tensor->type == GGML_TYPE_F16 ? (const void *) halves.data() : values.data();
    ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor));
}

static void compute(ggml_tensor * result) {
    ggml_cgraph * graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, result);
    GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
}

// Making a stream binds a thread as a side effect, so the stream is made here first.
static void on_a_new_thread(const std::function<void()> & work) {
    ggml_backend_synchronize(backend);
    std::thread(work).join();
}

// Three queries in four heads, over five of a cache's eight positions in two heads, against plain arithmetic.
static void attention(bool masked, bool strided) {
    const int     size = 16, rows = 3, heads = 4, key_heads = 2, length = 5, places = strided ? 8 : length;
    ggml_tensor * q    = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, size, heads, rows);
    // K is laid out as llama.cpp's cache is. V is by head when strided, and then has to be copied.
    ggml_tensor * k    = ggml_new_tensor_3d(ctx, GGML_TYPE_F16, size, key_heads, places);
    ggml_tensor * v    = ggml_new_tensor_3d(ctx, GGML_TYPE_F16, size, strided ? places : key_heads, strided ? key_heads : places);
    ggml_tensor * mask = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, length, rows);
    const size_t  v_place = v->nb[strided ? 1 : 2], v_head = v->nb[strided ? 2 : 1];
    ggml_tensor * out = ggml_flash_attn_ext(
        ctx, ggml_permute(ctx, q, 0, 2, 1, 3), ggml_view_4d(ctx, k, size, length, key_heads, 1, k->nb[2], k->nb[1], k->nb[3], 0),
        ggml_view_4d(ctx, v, size, length, key_heads, 1, v_place, v_head, v->nb[3], 0), masked ? mask : nullptr, 0.25f, 0, 0);
    ggml_backend_alloc_ctx_tensors(ctx, backend);

    std::map<ggml_tensor *, Floats> given;
    for (ggml_tensor * tensor : { q, k, v, mask }) {
        for (int i = 0; i < ggml_nelements(tensor); ++i) {
            const bool future = tensor == mask && i % length > i / length + length - rows;
            given[tensor].push_back(future ? -INFINITY : (rand() % 33 - 16) / 16.0f);
        }
        write(tensor, given[tensor]);
    }
    compute(out);

    const Floats got = read(out);
    for (int query = 0; query < rows * heads; ++query) {
        const int row = query / heads, head = query % heads / (heads / key_heads);
        Floats    sum(size);
        float     total = 0;
        for (int at = 0; at < length; ++at) {
            float score = masked ? given[mask][row * length + at] : 0;
            for (int i = 0; i < size; ++i) score += 0.25f * given[q][query * size + i] * given[k][(at * key_heads + head) * size + i];
            for (int i = 0; i < size; ++i) sum[i] += std::exp(score) * given[v][(at * v_place + head * v_head) / 2 + i];
            total += std::exp(score);
        }
        for (int i = 0; i < size; ++i) GGML_ASSERT(std::fabs(got[query * size + i] - sum[i] / total) < 2e-3f);
    }
}

int main(int, char ** words) {
    const std::string name = words[1];
    ctx                    = ggml_init({ 1 << 22, nullptr, true });
    backend                = ggml_backend_cann_init(0);
    ggml_backend_dev_t device = ggml_backend_get_device(backend);
    ggml_tensor *      x      = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 4);
    ggml_tensor *      y      = ggml_sqr(ctx, x);
    ggml_backend_alloc_ctx_tensors(ctx, backend);
    write(x, numbers);
    ggml_backend_event_t event = ggml_backend_event_new(device);
    Floats               got(4);

    const std::map<std::string, std::function<void()>> cases = {
        { "set_and_get", [&] {
            on_a_new_thread([&] { write(y, numbers); });
            on_a_new_thread([&] { GGML_ASSERT(read(y) == numbers); });
        } },
        { "set_async", [&] {
            on_a_new_thread([&] { ggml_backend_tensor_set_async(backend, y, numbers.data(), 0, ggml_nbytes(y)); });
            GGML_ASSERT(read(y) == numbers);
        } },
        { "get_async", [&] {
            on_a_new_thread([&] { ggml_backend_tensor_get_async(backend, x, got.data(), 0, ggml_nbytes(x)); });
            GGML_ASSERT(got == numbers);
        } },
        { "event_record", [&] { on_a_new_thread([&] { ggml_backend_event_record(event, backend); }); } },
        { "event_wait", [&] { on_a_new_thread([&] { ggml_backend_event_wait(backend, event); }); } },
        { "sqr_twice", [&] {
            compute(y);
            compute(y);
            GGML_ASSERT(y->src[1] == nullptr && read(y) == Floats({ 1, 4, 9, 16 }));
        } },
        { "host_buffer", [&] {
            ggml_backend_dev_props props;
            ggml_backend_dev_get_props(device, &props);
            GGML_ASSERT(!props.caps.host_buffer);
            setenv("GGML_CANN_FORCE_PINNED", "1", 1);
            ggml_backend_dev_get_props(device, &props);
            GGML_ASSERT(props.caps.host_buffer);
        } },
        { "attention_mask", [] { attention(true, false); } },
        { "free", [&] { on_a_new_thread([] { ggml_backend_free(backend); }); } },
        { "free_unused", [&] {
            ggml_backend_free(ggml_backend_cann_init(0));
            GGML_ASSERT(read(x) == numbers);
        } },
        { "copy", [&] {
            on_a_new_thread([&] { ggml_backend_tensor_copy(x, y); });
            GGML_ASSERT(read(y) == numbers);
        } },
        { "copy_async", [&] {
            on_a_new_thread([&] { ggml_backend_tensor_copy_async(backend, backend, x, y); });
            GGML_ASSERT(read(y) == numbers);
        } },
        { "pinned", [&] {
            ggml_backend_buffer_type_t pinned = ggml_backend_cann_host_buffer_type();
            on_a_new_thread([&] { GGML_ASSERT(ggml_backend_buffer_get_type(ggml_backend_buft_alloc_buffer(pinned, 64)) == pinned); });
        } },
        { "attention_strides", [] { attention(false, true); } },
    };
    cases.at(name)();
}
