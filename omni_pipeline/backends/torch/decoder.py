"""A decoder on torch. The host pads each pass to a shape, and the device computes it as one function."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.device_function import DeviceFunction
from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.torch.attention import Attention
from omni_pipeline.backends.torch.cache import Cache, Rows
from omni_pipeline.backends.torch.dimensions import read_dimensions
from omni_pipeline.backends.torch.rope import Rope
from omni_pipeline.backends.torch.shapes import MOST_POSITIONS, Shape, Shapes
from omni_pipeline.backends.torch.share import Share
from omni_pipeline.backends.torch.sparse.attention import SparseAttention
from omni_pipeline.backends.torch.transformer import Transformer
from omni_pipeline.backends.torch.weights import Loader
from omni_pipeline.errors import ContextError
from omni_pipeline.events import Floats
from omni_pipeline.llm.decoder import NOT_ASKED, Feed, Generation, Output, generate_on_host, input_rows
from omni_pipeline.weights.hf_config import SparseConfig
from omni_pipeline.weights.model_file import ModelFile


@dataclass(frozen=True)
class Features:
    """Each is off by default."""

    quant: str | None = None
    sparse: SparseConfig | None = None
    share: Share = Share()  # noqa: RUF009 - it is frozen


_PLAIN = Features()


def _most_logits(length: int) -> int:
    """At how many of a row's positions the logits may be wanted: the last, and the one before a guess."""
    return min(length, 2)


class TorchDecoder:
    """A language model. Its tokens are looked up in the file, which keeps the largest table off the device."""

    _NAME = "the LLM"
    _TABLE = "token_embd.weight"

    def __init__(
        self, file: ModelFile, target: Target, seats: int, context: int, longest: int, features: Features = _PLAIN
    ) -> None:
        """A `context` of 0 is the model's own. A feed is computed in parts of at most `longest` positions."""
        dimensions = read_dimensions(file)
        self.seats = seats
        self.capacity = context or dimensions.context
        self.nan_cause = ""
        if target.dtype == torch.float16:
            self.nan_cause = "float16 may have overflowed: try precision=bfloat16, which `omni-pipeline verify` checks"
        self._file = file
        self._target = target
        self._share = features.share
        self._width = dimensions.width
        self.longest = min(longest, self.capacity)
        self._shapes = Shapes(seats, self.longest, self.capacity, target.fixed)
        self._lengths = [0] * seats
        self._written = [0] * seats  # the greatest length since the seat was last cleared

        held = replace(dimensions, kv_heads=len(self._share.of(dimensions.kv_heads)))
        self._cache = Cache(held, target, seats, self.capacity, spare=MOST_POSITIONS)
        group = dimensions.heads // dimensions.kv_heads
        if features.sparse and self.capacity > features.sparse.dense_len:
            self._attention: Attention = SparseAttention(self._cache, target, group, features.sparse)
        else:
            self._attention = Attention(self._cache, target, group)
        self._rope = Rope(dimensions, self.capacity, target.device)
        loader = Loader(file, target, features.quant)
        head_loader = replace(loader, quant="int8") if features.quant else loader  # the head loses most by rounding
        # First, while there is room: packing it takes a copy of gigabytes.
        self._head = head_loader.product(self._head_weight(head_loader))
        self._transformer = Transformer(loader, dimensions, self._share, self._attention, self._rope)
        self._step = DeviceFunction(self._step_on_device, target, self._NAME)
        self._capture(self._step, ((*self._example(shape), _most_logits(shape.length)) for shape in self._shapes))

    def step(self, feeds: Sequence[Feed]) -> list[Output]:
        last_parts = self._feed_all_but_last_parts(feeds)
        outputs: dict[int, Output] = {}
        for group in self._groups(last_parts):
            outputs |= self._compute(group)
        return [outputs.get(feed.seat, Output()) for feed in feeds]

    def takes_guess(self, after: int) -> bool:
        return after % self.longest != 0

    def generate(self, generations: Sequence[Generation]) -> list[list[int]]:
        return generate_on_host(self, generations)

    def length(self, seat: int) -> int:
        return self._lengths[seat]

    def forget(self, seat: int, first: int, count: int) -> None:
        if first + count < self._lengths[seat]:
            self._cache.move_back(seat, first + count, self._lengths[seat], count, self._rope.back(count))
            self._attention.keys_moved(seat)
        self._lengths[seat] -= count

    def clear(self, seat: int) -> None:
        if self._written[seat]:
            self._cache.zero(seat, self._written[seat])
        self._lengths[seat] = self._written[seat] = 0

    def close(self) -> None:
        """A device function refers back to this object, so the weights would otherwise wait for the collector."""
        del self._step, self._transformer, self._head, self._cache, self._attention

    def _head_weight(self, loader: Loader) -> Tensor:
        name = "output.weight" if "output.weight" in self._file.tensors else self._TABLE
        tokens = self._file.shape(self._TABLE)[0]
        return loader.matrix(name, tokens, self._width, rows=self._share.of(tokens))

    def _step_on_device(self, x: Tensor, rows: Rows, logit_count: int) -> tuple[Tensor, Tensor | None]:
        """The hidden state at each row's last position, and the logits at its last `logit_count`."""
        hidden = self._transformer(x, rows, max(logit_count, 1))
        return hidden[:, -1], self._head(hidden) if logit_count else None

    def _feed_all_but_last_parts(self, feeds: Sequence[Feed]) -> list[Feed]:
        """Return what is left of each feed for one pass."""
        longest = self._shapes.longest
        last_parts = []
        for feed in feeds:
            positions = feed.positions
            while len(positions) > longest:
                self._compute([Feed(feed.seat, positions[:longest], logits=False)])
                positions = positions[longest:]
            last_parts.append(feed._replace(positions=positions))
        return last_parts

    def _groups(self, feeds: Sequence[Feed]) -> Iterator[list[Feed]]:
        feeds = [feed for feed in feeds if len(feed.positions)]
        for indexes in self._shapes.groups([len(feed.positions) for feed in feeds]):
            yield [feeds[index] for index in indexes]

    def _compute(self, feeds: Sequence[Feed]) -> dict[int, Output]:
        """One pass, and its outputs by seat."""
        x, rows = self._inputs(feeds)
        if self._target.fixed or any(feed.guessed for feed in feeds):  # one graph serves every kind of feed
            logit_count = _most_logits(x.shape[1])
        else:
            logit_count = int(any(feed.logits for feed in feeds))
        hidden, logits = self._step(x, rows, logit_count)
        outputs = {}
        for row, feed in enumerate(feeds):
            self._lengths[feed.seat] += len(feed.positions)
            outputs[feed.seat] = Output(
                logits=logits[row, -1] if feed.logits else NOT_ASKED,
                hidden=hidden[row] if feed.hidden else NOT_ASKED,
                logits_before_guess=logits[row, 0] if feed.guessed else NOT_ASKED,
            )
        return outputs

    def _inputs(self, feeds: Sequence[Feed], ahead: int = 0) -> tuple[Floats, Rows]:
        """A pass's embeddings and rows, padded. Its span has room for `ahead` more positions, if the seats do."""
        end = max(self._lengths[feed.seat] + len(feed.positions) for feed in feeds)
        if end > self.capacity:
            raise ContextError(f"a context of {self.capacity} positions is too small: this needs {end}; raise -c")
        longest = max(len(feed.positions) for feed in feeds)
        shape = self._shapes.fit(len(feeds), longest, min(end + ahead, self.capacity))
        x = np.zeros((shape.rows, shape.length, self._width), np.float32)
        seats, starts, counts = np.zeros((3, shape.rows), np.int64)
        for row, feed in enumerate(feeds):
            seats[row] = feed.seat
            starts[row] = self._lengths[feed.seat]
            counts[row] = len(feed.positions)
            x[row, : counts[row]] = input_rows(self._file, feed.positions, self._TABLE)
            # Noted beforehand, since a pass that fails half-way has written too.
            reach = min(int(starts[row] + counts[row]) + ahead, self.capacity)
            self._written[feed.seat] = max(self._written[feed.seat], reach)
        return x, self._rows(seats, starts, counts, shape.span)

    def _rows(self, seats: Any, starts: Any, counts: Any, span: int) -> Rows:
        """These arrays reach the device as tensors. A graph can name its seat only if there is no other."""
        named = self.seats == 1 or (len(seats) == 1 and not self._target.fixed)
        return Rows(seats, starts, counts, span, only_seat=int(seats[0]) if named else None)

    def _example(self, shape: Shape) -> tuple[Floats, Rows]:
        """Inputs to capture a shape with, and to check its graph on: real tokens, in rows of unlike lengths."""
        seats = np.arange(shape.rows)
        tokens = np.arange(shape.rows * shape.length) % self._file.shape(self._TABLE)[0]
        x = self._file.rows(self._TABLE, tokens.tolist()).reshape(shape.rows, shape.length, -1)
        counts = np.maximum(shape.length - seats, 1)
        return x, self._rows(seats, np.minimum(seats + 1, shape.span - counts), counts, shape.span)

    def _capture(self, function: DeviceFunction, examples: Iterable[Sequence[Any]]) -> None:
        """Of the cache, the check copies and compares only the last layer, which depends on all the others."""
        if self._target.capture:
            state = [self._cache.layers[-1, : self.seats * self.capacity]]
            # A rank that gave up on a graph would make fewer sums than the others, who would wait for ever.
            function.capture(examples, state, required=self._share.ranks > 1)
            self._cache.layers.zero_()
