"""A decoder on llama.cpp's C API, fed embeddings so that tokens, sound and pictures share one batch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from omni_pipeline.backends.builtin import llama_log
from omni_pipeline.backends.builtin.llama_device import load_model
from omni_pipeline.backends.builtin.llama_graph import LastGraph
from omni_pipeline.backends.builtin.llama_passes import Pass, plan_passes
from omni_pipeline.devices.ggml import check_splits, nan_cause
from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.llm.decoder import NOT_ASKED, Feed, Generation, Output, Position, generate_on_host, input_rows
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile

_BATCH = 256  # the most rows in one call: a unit with a picture has 79
_PADDING = 0  # any token will do
# How many rows take as long as reading the weights once.
_ROWS_PER_PASS_ON_CPU, _ROWS_PER_PASS_ON_DEVICE = 8, 128


class LlamaDecoder:
    """Each seat is a sequence of one context, with a cache of its own."""

    def __init__(self, file: GgufFile, placement: Placement, settings: Settings, tokens_only: bool = False) -> None:
        """With `tokens_only`, llama.cpp looks the tokens up, as it must if a model scales or extends its embeddings."""
        device = placement.device
        self.model = load_model(file, device, settings.gpu_layers, settings.flash_attention, settings.kv_cache)
        self.seats = settings.conversations
        self.nan_cause = nan_cause(device, settings.flash_attention)
        self.capacity = settings.context or int(llama_cpp.llama_model_n_ctx_train(self.model))
        with llama_log.recording() as log:
            context = llama_cpp.llama_init_from_model(self.model, _context_params(self.capacity, placement, settings))
        if not context:
            llama_cpp.llama_model_free(self.model)
            size = f"{self.capacity} positions" if self.seats == 1 else f"{self.seats} times {self.capacity} positions"
            raise file.error(f"llama.cpp cannot make a context of {size}: {llama_log.reason()}")
        self._file = file
        self._tokens_only = tokens_only
        self._context = context
        self._memory = llama_cpp.llama_get_memory(context)
        self._graph = LastGraph(context, llama_cpp.llama_model_n_layer(self.model), self.seats)
        self._tokens = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self._width = llama_cpp.llama_model_n_embd(self.model)
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0 if tokens_only else self._width, 1)
        self._most_rows = settings.micro_batch
        self._rows_per_pass = _ROWS_PER_PASS_ON_CPU if device == "cpu" else _ROWS_PER_PASS_ON_DEVICE
        if llama_cpp.llama_model_is_recurrent(self.model) or llama_cpp.llama_model_is_hybrid(self.model):
            self._rows_per_pass = 0  # its state cannot be wound back, so it takes no padding
        self._lengths = [0] * self.seats
        self._used: set[int] = set()  # the seats that have been fed since they were last cleared
        try:
            check_splits(file, device, settings.gpu_layers, log)
        except OmniError:
            self.close()
            raise

    def step(self, feeds: Sequence[Feed]) -> list[Output]:
        last_parts = [self._feed_all_but_last_part(feed) for feed in feeds]
        room = [self.capacity - length for length in self._lengths]
        outputs: dict[int, Output] = {}
        for planned in plan_passes(last_parts, room, self._most_rows, self._rows_per_pass):
            outputs |= self._compute(planned)
        return [outputs.get(feed.seat, Output()) for feed in feeds]

    def takes_guess(self, after: int) -> bool:
        return after % self._most_rows != 0

    def generate(self, generations: Sequence[Generation]) -> list[list[int]]:
        return generate_on_host(self, generations)

    def length(self, seat: int) -> int:
        return self._lengths[seat]

    def forget(self, seat: int, first: int, count: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, seat, first, first + count):
            raise OmniError(f"llama.cpp could not evict positions {first} to {first + count}")
        if first + count < self._lengths[seat]:  # on a model that cannot shift, even an empty shift aborts
            if not llama_cpp.llama_memory_can_shift(self._memory):
                raise OmniError("llama.cpp cannot slide this model's context")
            llama_cpp.llama_memory_seq_add(self._memory, seat, first + count, -1, -count)
        self._lengths[seat] -= count

    def clear(self, seat: int) -> None:
        if seat in self._used:
            llama_cpp.llama_memory_seq_rm(self._memory, seat, -1, -1)
            self._graph.wipe(seat)
            self._used.remove(seat)
        self._lengths[seat] = 0

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        self._graph.close()
        llama_cpp.llama_model_free(self.model)

    def _feed_all_but_last_part(self, feed: Feed) -> Feed:
        """Return the part of a feed that is left for one pass."""
        positions = feed.positions
        while len(positions) > self._most_rows:
            self._compute(Pass((Feed(feed.seat, positions[: self._most_rows], logits=False),)))
            positions = positions[self._most_rows :]
        return feed._replace(positions=positions)

    def _compute(self, planned: Pass) -> dict[int, Output]:
        """One pass, and the outputs that it was asked for, by seat."""
        last_rows, output_rows = self._fill_batch(planned)
        status = llama_cpp.llama_decode(self._context, self._batch)
        llama_cpp.llama_synchronize(self._context)  # so that a stage's time covers its own stream's work
        self._used.update(feed.seat for feed in planned.feeds)
        if status:
            position = self._lengths[planned.feeds[0].seat]
            raise OmniError(
                f"llama.cpp could not decode at position {position} (status {status}): {llama_log.reason()}"
            )
        for feed in planned.feeds:
            self._lengths[feed.seat] += len(feed.positions)
        if planned.rows > sum(len(feed.positions) for feed in planned.feeds):
            for seat in planned.seats:  # take the padding out again
                llama_cpp.llama_memory_seq_rm(self._memory, seat, self._lengths[seat], -1)
        states = self._graph.hidden_states() if any(feed.hidden for feed in planned.feeds) else NOT_ASKED
        outputs = {}
        for feed in planned.feeds:
            row = last_rows[feed.seat]
            outputs[feed.seat] = Output(
                logits=self._logits(row) if feed.logits else NOT_ASKED,
                hidden=states[output_rows.index(row)] if feed.hidden else NOT_ASKED,
                logits_before_guess=self._logits(row - 1) if feed.guessed else NOT_ASKED,
            )
        return outputs

    def _fill_batch(self, planned: Pass) -> tuple[dict[int, int], list[int]]:
        """Return each feed's last row, by its seat, and in order the rows that have an output."""
        batch, seats, length = self._batch, planned.seats, planned.length
        feeds = {feed.seat: feed for feed in planned.feeds}
        positions: list[Position] = []
        last_rows = {}
        output_rows = []
        for seat in seats:
            if feed := feeds.get(seat):
                positions += feed.positions
                last = last_rows[seat] = len(positions) - 1
                if feed.guessed:
                    output_rows.append(last - 1)
                if feed.logits or feed.hidden:
                    output_rows.append(last)
            positions += [_PADDING] * (length - len(feed.positions) if feed else length)
        batch.n_tokens = len(positions)
        for row in range(len(positions)):
            seat = seats[row // length]
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = seat
            batch.pos[row] = self._lengths[seat] + row % length
            batch.logits[row] = row in output_rows
        if self._tokens_only:
            np.ctypeslib.as_array(batch.token, (len(positions),))[:] = positions
        else:
            np.ctypeslib.as_array(batch.embd, (len(positions), self._width))[:] = input_rows(self._file, positions)
        return last_rows, output_rows

    def _logits(self, row: int) -> Floats:
        return np.array(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, row), (self._tokens,)))


def _context_params(capacity: int, placement: Placement, settings: Settings) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    # llama.cpp shares the context out evenly, in whole blocks of 256, and cuts the batch down to it.
    params.n_ctx = settings.conversations * math.ceil(capacity / _BATCH) * _BATCH
    params.n_seq_max = settings.conversations
    params.n_outputs_max = 2 * settings.conversations  # a feed that ends in a guess has two
    params.kv_unified = False  # in a shared cache, one sequence's NaN would reach all the others
    params.n_batch = _BATCH
    params.n_ubatch = settings.micro_batch
    params.type_k = params.type_v = GGMLQuantizationType[settings.kv_cache.upper()]
    params.n_threads = params.n_threads_batch = placement.threads
    params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
    params.flash_attn_type = int(settings.flash_attention)  # never "auto", which turns it on where it is unsafe
    params.offload_kqv = params.op_offload = placement.device != "cpu"
    return params
