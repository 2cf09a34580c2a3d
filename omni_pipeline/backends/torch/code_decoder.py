"""The TTS's decoder, which draws its speech codes on the device, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.device_function import DeviceFunction
from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.torch.cache import Rows
from omni_pipeline.backends.torch.decoder import TorchDecoder
from omni_pipeline.backends.torch.sampler import NOT_FINITE, Draws, draw, plan_draws
from omni_pipeline.backends.torch.weights import Loader
from omni_pipeline.events import Floats
from omni_pipeline.llm.decoder import Feed, Generation
from omni_pipeline.minicpm.samplers import chat_code_rules, duplex_code_rules
from omni_pipeline.settings import Sampling
from omni_pipeline.weights.gguf_file import GgufFile

# It divides a second's 25 codes. A longer block waits less, but wastes more at a turn's end and keeps other seats out.
BLOCK = 5
_LONGEST = 16  # positions in a pass: a chunk's words seldom come to more


class CodeDecoder(TorchDecoder):
    _NAME = "the TTS"
    _TABLE = "emb_code.0.weight"

    def __init__(self, file: GgufFile, target: Target, seats: int, longest: int) -> None:
        super().__init__(file, target, seats, context=0, longest=min(longest, _LONGEST))
        self._table = torch.from_numpy(file.floats(self._TABLE)).to(target.device)
        self._draw = DeviceFunction(self._draw_on_device, target, "the TTS's block of codes", beside=self._step)
        self._capture(self._draw, self._draw_examples())

    def generate(self, generations: Sequence[Generation]) -> list[list[int]]:
        by_seat = {each.seat: each for each in generations}
        last_parts = self._feed_all_but_last_parts([Feed(each.seat, each.positions) for each in generations])
        codes: dict[int, list[int]] = {}
        for feeds in self._groups(last_parts):
            codes |= self._draw_block(feeds, [by_seat[feed.seat] for feed in feeds])
        return [codes[each.seat] for each in generations]

    def close(self) -> None:
        del self._draw, self._table
        super().close()

    def _head_weight(self, loader: Loader) -> Tensor:
        codes = self._file.shape(self._TABLE)[0]
        return loader.matrix("head_code.0.weight", self._width, codes).T

    def _draw_block(self, feeds: Sequence[Feed], generations: Sequence[Generation]) -> dict[int, list[int]]:
        # A seat draws no more codes than it has room to feed.
        generations = [
            each._replace(uniforms=each.uniforms[: self.capacity - self.length(feed.seat) - len(feed.positions) + 1])
            for feed, each in zip(feeds, generations, strict=True)
        ]
        steps = BLOCK if self._target.fixed else min(BLOCK, max(len(each.uniforms) for each in generations))
        x, rows = self._inputs(feeds, ahead=steps - 1)
        blocks = self._draw(x, rows, plan_draws(generations, len(x), steps))
        drawn = {}
        for feed, generation, block in zip(feeds, generations, blocks, strict=False):
            codes: list[int] = block[: len(generation.uniforms)].tolist()
            if generation.rules.stop in codes:
                del codes[codes.index(generation.rules.stop) + 1 :]
            self._lengths[feed.seat] += len(feed.positions) + len(codes) - 1
            drawn[feed.seat] = [] if NOT_FINITE in codes else codes
        return drawn

    def _draw_on_device(self, x: Tensor, rows: Rows, draws: Draws) -> Tensor:
        """[rows, steps] codes. A row that has ended goes on computing as padding, and so leaves its seat alone."""
        recent = draws.recent
        going = draws.wanted > 0
        block = []
        for step, uniform in enumerate(draws.uniforms.split(1, dim=1)):
            logits = self._head(self._transformer(x, rows)[:, 0]).float()
            code = draw(logits, draws, recent, uniform)
            finite = logits.isfinite().all(dim=1, keepdim=True)
            block.append(code.masked_fill(~finite, NOT_FINITE))

            going = going & (code != draws.stop) & (draws.wanted > step + 1)
            recent = torch.cat([recent[:, 1:], code], dim=1)
            x = self._table.index_select(0, code[:, 0])[:, None]
            rows = rows._replace(starts=rows.starts + rows.counts, counts=going[:, 0].long())
        return torch.cat(block, dim=1)

    def _draw_examples(self) -> Iterator[tuple[Floats, Rows, Draws]]:
        """Each shape, with and without the sort. The other rules are data, which any graph follows."""
        rng = np.random.default_rng(0)
        for shape in self._shapes:
            for rules in (duplex_code_rules(Sampling(), may_end=False), chat_code_rules(Sampling())):
                generations = [Generation(seat, [], rules, [seat], rng.random(BLOCK)) for seat in range(shape.rows)]
                yield *self._example(shape), plan_draws(generations, shape.rows, BLOCK)
