"""What the flow remembers of each conversation, and how that lies in a voice file."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.dit import Dit
from omni_pipeline.backends.builtin.dit_torch import DitPlan, DitState
from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.builtin.slots import PromptedCache
from omni_pipeline.backends.builtin.token_encoder import EncoderPlan, EncoderState, TokenEncoder
from omni_pipeline.minicpm.voice_file import Voice

_RECENT_CODES = 50  # what a cache keeps beside the prompt's length


class FlowPlan(NamedTuple):
    """The host's share of a window."""

    encoder: EncoderPlan
    dit: DitPlan


class FlowState(NamedTuple):
    """One seat, as views of the memory that all seats share."""

    encoder: EncoderState
    dit: DitState


class FlowSeats:
    """Every seat starts with `voice`, and takes windows that sound up to `most_codes` codes."""

    def __init__(
        self, encoder: TokenEncoder, dit: Dit, target: Target, voice: Voice[Tensor], seats: int, most_codes: int
    ) -> None:
        self.voices = [voice] * seats
        self._encoder = encoder
        self._dit = dit

        def cache(prompt: Tensor, rows_per_code: int, *, newest_first: bool) -> PromptedCache:
            kept, most_new = rows_per_code * _RECENT_CODES, rows_per_code * most_codes
            return PromptedCache(target, seats, prompt, kept=kept, most_new=most_new, newest_first=newest_first)

        code_prompt, frame_prompt = self._encoder_prompts(voice)
        self._code_cache = cache(code_prompt, 1, newest_first=False)
        self._frame_cache = cache(frame_prompt, 2, newest_first=False)
        self._dit_cache = cache(_dit_prompt(voice), 2, newest_first=True)
        self._encoder_history = torch.stack([voice.conformer_cnn_cache] * seats)
        self._dit_history = torch.stack([_dit_history(voice)] * seats, dim=2).contiguous()
        self._speakers = torch.stack([dit.speaker(voice.spk_cb)] * seats)
        self.states = [self._state(seat) for seat in range(seats)]

    def use(self, seat: int, voice: Voice[Tensor]) -> None:
        self._dit_cache.use(seat, _dit_prompt(voice))  # first, so that nothing has changed if memory runs out
        code_prompt, frame_prompt = self._encoder_prompts(voice)
        self._code_cache.use(seat, code_prompt)
        self._frame_cache.use(seat, frame_prompt)
        self._speakers[seat] = self._dit.speaker(voice.spk_cb)
        self.voices[seat] = voice
        self.states = [self._state(each) for each in range(len(self.voices))]
        self.clear(seat)

    def clear(self, seat: int) -> None:
        for cache in (self._code_cache, self._frame_cache, self._dit_cache):
            cache.clear(seat)
        self._encoder_history[seat] = self.voices[seat].conformer_cnn_cache
        self._dit_history[:, :, seat] = _dit_history(self.voices[seat])

    def plan(self, seat: int, codes: int) -> FlowPlan:
        """Make room for a window that sounds this many codes."""
        frames = 2 * codes
        encoder = EncoderPlan(
            code_tail=np.arange(2) + codes,
            frame_tail=np.arange(4) + frames,
            codes=self._code_cache.plan(seat, codes),
            frames=self._frame_cache.plan(seat, frames),
        )
        return FlowPlan(encoder, DitPlan(tail=np.arange(2) + frames, cache=self._dit_cache.plan(seat, frames)))

    def as_voice(self, seat: int, frames: int) -> Voice[Tensor]:
        """The seat after one window of `frames` frames from an empty prompt, in the file's layout."""
        code_rows = self._code_cache.views[seat][..., : frames // 2, :].repeat(1, 1, 1, 2, 1)
        encoder_rows = torch.cat([code_rows, self._frame_cache.views[seat][..., :frames, :]])
        dit_rows = self._dit_cache.views[seat][..., :frames, :]
        return Voice(
            spk_cb=self.voices[seat].spk_cb,
            conformer_cnn_cache=self._encoder_history[seat],
            conformer_att_cache=encoder_rows.permute(0, 2, 3, 1, 4).flatten(3),
            estimator_cnn_cache=self._dit_history[:, :, seat].permute(2, 0, 3, 1, 4).flatten(3),
            estimator_att_cache=dit_rows.permute(2, 0, 3, 4, 1, 5).flatten(4).flatten(1, 2),
        )

    def _state(self, seat: int) -> FlowState:
        encoder = EncoderState(
            history=self._encoder_history[seat],
            codes=self._encoder.code_stack.state(self._code_cache.views[seat], self._code_cache.most_new),
            frames=self._encoder.frame_stack.state(self._frame_cache.views[seat], self._frame_cache.most_new),
        )
        dit = self._dit.state(self._speakers[seat], self._dit_cache.views[seat], self._dit_history[:, :, seat])
        return FlowState(encoder, dit)

    def _encoder_prompts(self, voice: Voice[Tensor]) -> tuple[Tensor, Tensor]:
        """Those of the layers at the codes' rate and at the frames', each [layer, key or value, head, row, size]."""
        rows = voice.conformer_att_cache.unflatten(-1, (2, -1)).permute(0, 3, 1, 2, 4)
        code_layers = len(self._encoder.code_stack.layers)
        codes = rows.shape[3] // 2  # the file holds their rows twice in a row
        return rows[:code_layers, :, :, :codes], rows[code_layers:]


def _dit_prompt(voice: Voice[Tensor]) -> Tensor:
    """[step and block, key or value, branch, head, frame, size]"""
    layers = voice.estimator_cnn_cache.shape[1]
    rows: Tensor = voice.estimator_att_cache.unflatten(3, (2, -1)).unflatten(1, (layers, -1))
    return rows.permute(1, 4, 0, 2, 3, 5)


def _dit_history(voice: Voice[Tensor]) -> Tensor:
    """[step and block, convolution, branch, time, width]"""
    rows: Tensor = voice.estimator_cnn_cache.unflatten(3, (2, -1))
    return rows.permute(1, 3, 0, 2, 4)
