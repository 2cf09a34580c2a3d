// The C interface that Python loads with ctypes. library.py repeats these signatures.
#pragma once

#include <stdint.h>

extern "C" {

// NULL on success. Otherwise the cause, which lasts until the thread's next call.
typedef const char * op_error;
typedef struct op_module op_module;
typedef void (*op_log)(const char * text);

// Contiguous and row-major, padded to four axes with leading ones. The caller owns inputs and outputs alike.
typedef struct { float * data; int64_t shape[4]; } op_floats;
typedef struct { int32_t * data; int64_t shape[4]; } op_ints;

// `facts` gets ggml's version, then a line for each device: its name, a tab and its description.
op_error op_start(op_log log, const char ** facts);
op_error op_close(op_module * module);

// A `device` is ggml's name for it: CPU, CANN0, CUDA1. Every call on a module first binds its thread to that device.
op_error op_vision_open(op_module ** module, const char * device, int threads, const char * path);
op_error op_vision_encode(op_module * module, op_floats pixels /* [height, width, 3] */, op_floats embeddings);

// Each chunk attends to the cache and joins it. Chunks between two resets must have the same length.
op_error op_audio_open(op_module ** module, const char * device, int threads, const char * path);
op_error op_audio_encode(op_module * module, op_floats mel /* [80, frames] */, op_floats embeddings);
op_error op_audio_reset(op_module * module);

// `cache_type` is a ggml_type. `layers` go to the device; -1 is all.
// Logits are made for the last row if either flag is set.
op_error op_decoder_open(op_module ** module, const char * device, int threads, const char * path,
                         int context, int micro_batch, int cache_type, int layers, int flash_attention);
op_error op_decoder_tokenize(op_module * module, const char * text, int bytes, op_ints tokens, int * count);
op_error op_decoder_feed(op_module * module, op_floats rows, int logits, int hidden);
op_error op_decoder_logits(op_module * module, op_floats logits);
op_error op_decoder_hidden(op_module * module, op_floats hidden);
op_error op_decoder_forget(op_module * module, int first, int count);
op_error op_decoder_reset(op_module * module);

// The flow has one window length: 28 codes, to 50 frames or to 56 if final.
op_error op_flow_open(op_module ** module, const char * device, int threads,
                      const char * encoder, const char * flow_matching, const char * flow_extra);
op_error op_flow_voice(op_module * module, int steps, op_floats speaker, op_floats encoder_history,
                       op_floats encoder_attention, op_floats dit_history, op_floats dit_attention);
op_error op_flow_run(op_module * module, op_ints codes, op_floats noise /* [frames, 80] */, int final,
                     op_floats mel /* [80, frames] */);
op_error op_flow_reset(op_module * module);

op_error op_vocoder_open(op_module ** module, const char * device, int threads, const char * path);
op_error op_vocoder_run(op_module * module, op_floats mel, op_floats source_tail, op_floats wave, op_floats source);

}
