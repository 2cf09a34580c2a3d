// The shim's interface with no model behind it. Each output shows what was handed over, and in which layout.
#include "shim.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

struct op_module {
    std::string name;
    std::thread::id owner = std::this_thread::get_id();
    std::vector<float> cache, last;  // a number for each row, chunk or window; the last row or the speaker
    size_t reads = 0;
};

static op_log log_sink;
static std::mutex mutex;
static std::string journal;
static std::vector<int> script = {0};
static std::atomic<int> gate{0};  // 1: the next audio reset is to wait; 2: it is waiting

template <class Array> static int64_t size(Array a) { return a.shape[0] * a.shape[1] * a.shape[2] * a.shape[3]; }
static float sum(const float * values, int64_t count) { return std::accumulate(values, values + count, 0.0f); }
static float cached(op_module * m) { return sum(m->cache.data(), m->cache.size()); }

static op_error note(op_module * m, const std::string & event) {
    std::lock_guard<std::mutex> lock(mutex);
    journal += m->name + " " + event + (m->owner == std::this_thread::get_id() ? "\n" : " on another thread\n");
    return nullptr;
}

static op_error open(op_module ** m, const char * name, const char * device, int threads, std::string more = "") {
    if (threads == 13) return "cannot load it: thirteen\nthreads";
    *m = new op_module{name};
    return note(*m, std::string("open ") + device + " x" + std::to_string(threads) + more);
}

extern "C" {
const char * double_journal() { static std::string text; text = journal; journal.clear(); return text.c_str(); }
void double_script(const int * tokens, int count) { script.assign(tokens, tokens + count); }
int double_gate(int state) { return state < 0 ? gate.load() : gate = state; }
}

op_error op_start(op_log log, const char ** facts) {
    if (getenv("DOUBLE_ABORTS")) { fputs("no driver\n", stderr); abort(); }
    (log_sink = log)("the double starts\n");
    *facts = getenv("DOUBLE_IS_OLD") ? "0.9.4\nCPU\tA processor" : "0.13.1\nCANN0\tA card\nCPU\tA processor";
    return nullptr;
}
op_error op_close(op_module * m) { note(m, "close"); delete m; return nullptr; }

op_error op_vision_open(op_module ** m, const char * device, int threads, const char *) {
    return open(m, "vision", device, threads);
}
op_error op_vision_encode(op_module *, op_floats pixels, op_floats out) {
    for (int64_t i = 0; i < size(out); i++) out.data[i] = pixels.data[i % size(pixels)];
    return pixels.shape[3] == 3 ? nullptr : "not RGB";
}

op_error op_audio_open(op_module ** m, const char * device, int threads, const char *) {
    return open(m, "audio", device, threads);
}
op_error op_audio_encode(op_module * m, op_floats mel, op_floats out) {
    if (mel.shape[2] != 80 || mel.shape[3] != 100) return "not one second";
    for (int64_t i = 0, width = out.shape[3]; i < size(out); i++)
        out.data[i] = i % width ? cached(m) : mel.data[i / width * 10];
    m->cache.push_back(mel.data[0]);
    return nullptr;
}
op_error op_audio_reset(op_module * m) {
    m->cache.clear();
    int armed = 1;
    gate.compare_exchange_strong(armed, 2);
    for (int tries = 0; gate == 2; tries++) {
        if (tries == 30000) return "Python did not run during the call";
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return nullptr;
}

op_error op_decoder_open(op_module ** m, const char * device, int threads, const char *, int context, int batch,
                         int cache, int layers, int flash) {
    if (getenv("DOUBLE_LOG")) log_sink(getenv("DOUBLE_LOG"));
    char more[96];
    snprintf(more, sizeof more, " context %d batch %d cache %d layers %d flash %d", context, batch, cache, layers, flash);
    return open(m, "decoder", device, threads, more);
}
op_error op_decoder_tokenize(op_module *, const char * text, int bytes, op_ints tokens, int * count) {
    for (*count = 0; *count < bytes; ++*count) tokens.data[*count] = uint8_t(text[*count]);
    return nullptr;
}
op_error op_decoder_feed(op_module * m, op_floats rows, int, int) {
    for (int64_t i = 0; i < size(rows); i += rows.shape[3]) m->cache.push_back(sum(rows.data + i, rows.shape[3]));
    m->last.assign(rows.data + size(rows) - rows.shape[3], rows.data + size(rows));
    return nullptr;
}
op_error op_decoder_logits(op_module * m, op_floats out) {
    const bool speech_codes = size(out) == 6562;
    for (int64_t i = 0; i < size(out); i++) out.data[i] = speech_codes && i < 6561 ? std::sin(i * cached(m)) : -100;
    if (!speech_codes) out.data[script[m->reads++ % script.size()]] = 100;
    return nullptr;
}
op_error op_decoder_hidden(op_module * m, op_floats out) {
    std::copy(m->last.begin(), m->last.end(), out.data);
    out.data[0] = cached(m);
    return nullptr;
}
op_error op_decoder_forget(op_module * m, int first, int count) {
    if (size_t(first + count) > m->cache.size()) return "cannot evict those positions";
    m->cache.erase(m->cache.begin() + first, m->cache.begin() + first + count);
    return nullptr;
}
op_error op_decoder_reset(op_module * m) { m->cache.clear(); m->reads = 0; return nullptr; }

op_error op_flow_open(op_module ** m, const char * device, int threads, const char *, const char *, const char *) {
    return open(m, "flow", device, threads);
}
op_error op_flow_voice(op_module * m, int steps, op_floats, op_floats, op_floats, op_floats, op_floats attention) {
    m->cache.clear();
    return note(m, "voice of " + std::to_string(attention.shape[2]) + " frames, " + std::to_string(steps) + " steps");
}
op_error op_flow_run(op_module * m, op_ints codes, op_floats noise, int final, op_floats mel) {
    const int frames = final ? 56 : 50;
    if (size(codes) != 28 || noise.shape[2] != frames || mel.shape[3] != frames) return "not a whole window";
    for (int i = 0; i < 80 * frames; i++) mel.data[i] = noise.data[i % frames * 80 + i / frames] + m->cache.size();
    for (int i = 0; i < frames; i++) mel.data[i] = codes.data[std::min(i / 2 + 3, 27)];
    m->cache.push_back(0);
    return nullptr;
}
op_error op_flow_reset(op_module * m) { m->cache.clear(); return nullptr; }

op_error op_vocoder_open(op_module ** m, const char * device, int threads, const char *) {
    return open(m, "vocoder", device, threads);
}
op_error op_vocoder_run(op_module *, op_floats mel, op_floats tail, op_floats wave, op_floats source) {
    for (int64_t i = 0; i < size(wave); i++) {
        wave.data[i] = std::sin(mel.data[i / 480] + mel.data[mel.shape[3] + i / 480]) / 2;
        source.data[i] = i < size(tail) ? tail.data[i] : -1;
    }
    return nullptr;
}
