"""What the flow remembers of each conversation, and how that lies in a voice file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.dit import Dit
from omni_pipeline.backends.builtin.dit_torch import DitPlan, DitState
from omni_pipeline.backends.builtin.layers import Target, causal_plan
from omni_pipeline.backends.builtin.seat_caches import GroupPlan
from omni_pipeline.backends.builtin.slots import PromptedCache
from omni_pipeline.backends.builtin.token_encoder import EncoderPlan, EncoderState, TokenEncoder
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD
from omni_pipeline.minicpm.voice_file import Voice

_RECENT_CODES = 50  # what a cache keeps beside the prompt's length


class FlowPlan(NamedTuple):
    """The host's share of a batch."""

    encoder: EncoderPlan
    dit: DitPlan


class FlowState(NamedTuple):
    """Every seat's memory, as the two networks take it."""

    encoder: EncoderState
    dit: DitState


class FlowSeats:
    """Every seat starts with `voice`, and takes windows that sound up to `most_codes` codes."""

    def __init__(
        self, encoder: TokenEncoder, dit: Dit, target: Target, voice: Voice[Tensor], seats: int, most_codes: int
    ) -> None:
        self.voices = [voice] * seats
        self._target = target
        self._most_codes = most_codes
        self._encoder = encoder
        self._dit = dit

        def cache(prompt: Tensor, rows_per_code: int, *, newest_first: bool) -> PromptedCache:
            kept, most_new = rows_per_code * _RECENT_CODES, rows_per_code * most_codes
            return PromptedCache(target, seats, prompt, kept=kept, most_new=most_new, newest_first=newest_first)

        code_prompt, frame_prompt = self._encoder_prompts(voice)
        self._code_cache = cache(code_prompt, 1, newest_first=False)
        self._frame_cache = cache(frame_prompt, 2, newest_first=False)
        self._dit_cache = cache(_dit_prompt(voice), 2, newest_first=True)
        self._caches = self._code_cache, self._frame_cache, self._dit_cache
        self._code_history = torch.stack([voice.conformer_cnn_cache[:2]] * seats)
        self._frame_history = torch.stack([voice.conformer_cnn_cache[2:]] * seats)
        self._dit_history = torch.stack([_dit_history(voice)] * seats, dim=2).contiguous()
        self._speakers = torch.stack([dit.speaker(voice.spk_cb)] * seats)
        self.state = self._state()

    def use(self, seat: int, voice: Voice[Tensor]) -> None:
        self._dit_cache.use(seat, _dit_prompt(voice))  # first, so that nothing has changed if memory runs out
        code_prompt, frame_prompt = self._encoder_prompts(voice)
        self._code_cache.use(seat, code_prompt)
        self._frame_cache.use(seat, frame_prompt)
        self._speakers[seat] = self._dit.speaker(voice.spk_cb)
        self.voices[seat] = voice
        self.state = self._state()
        self.clear(seat)

    def clear(self, seat: int) -> None:
        voice = self.voices[seat]
        for cache in self._caches:
            cache.clear(seat)
        self._code_history[seat] = voice.conformer_cnn_cache[:2]
        self._frame_history[seat] = voice.conformer_cnn_cache[2:]
        self._dit_history[:, :, seat] = _dit_history(voice)

    def rows(self, codes: int) -> int:
        """How many codes a window that sounds `codes` is computed as."""
        return self._most_codes if self._target.fixed else codes

    def plan(self, seats: Sequence[int], codes: Sequence[int]) -> FlowPlan:
        """Make room for a window in each of these seats, which sounds that many codes."""
        frames = [2 * count for count in codes]
        plans = self._code_cache.plan(seats, codes), self._frame_cache.plan(seats, frames)
        return self._plan(seats, codes, *plans, self._dit_cache.plan(seats, frames))

    def trial_plan(self, seats: Sequence[int]) -> FlowPlan:
        """For full windows that change nothing but `trial_state`."""
        return self._plan(seats, [self._most_codes] * len(seats), *(cache.trial_plan(seats) for cache in self._caches))

    def trial_state(self) -> list[Tensor]:
        state = [self._code_history, self._frame_history, self._dit_history]
        for cache in self._caches:
            state += cache.memory.first_slots(cache.most_new)
        return state

    def as_voice(self, seat: int, frames: int) -> Voice[Tensor]:
        """The seat after one window of `frames` frames from an empty prompt, in the file's layout."""
        code_rows = self._code_cache.memory.views[seat][:, :, 0, :, : frames // 2].repeat(1, 1, 1, 2, 1)
        encoder_rows = torch.cat([code_rows, self._frame_cache.memory.views[seat][:, :, 0, :, :frames]])
        dit_rows = self._dit_cache.memory.views[seat][..., :frames, :]
        return Voice(
            spk_cb=self.voices[seat].spk_cb,
            conformer_cnn_cache=torch.cat([self._code_history[seat], self._frame_history[seat]]),
            conformer_att_cache=encoder_rows.permute(0, 2, 3, 1, 4).flatten(3),
            estimator_cnn_cache=self._dit_history[:, :, seat].permute(2, 0, 3, 1, 4).flatten(3),
            estimator_att_cache=dit_rows.permute(2, 0, 3, 4, 1, 5).flatten(4).flatten(1, 2),
        )

    def _plan(self, seats: Sequence[int], codes: Sequence[int], *cache_plans: tuple[GroupPlan, ...]) -> FlowPlan:
        code_plans, frame_plans, dit_plans = cache_plans
        windows = [(seat, self.rows(count), count) for seat, count in zip(seats, codes, strict=True)]
        frame_windows = [(seat, 2 * rows, 2 * real) for seat, rows, real in windows]
        # Each window's look-ahead lies between its codes that sound and the next window's.
        window_of_code = np.repeat(np.arange(len(windows)), [rows for _, rows, _ in windows])
        sounding = np.arange(len(window_of_code)) + LOOK_AHEAD * window_of_code
        encoder = EncoderPlan(
            ahead=sounding[:, None] + np.arange(LOOK_AHEAD + 1),
            look_back=causal_plan(len(self.voices), 3, windows),
            upsample=causal_plan(len(self.voices), 5, frame_windows),
            codes=code_plans,
            frames=frame_plans,
        )
        return FlowPlan(encoder, _dit_plan(len(self.voices), frame_windows, dit_plans))

    def _state(self) -> FlowState:
        encoder = EncoderState(
            code_history=self._code_history.flatten(0, 1),
            frame_history=self._frame_history.flatten(0, 1),
            codes=self._encoder.code_stack.state(self._code_cache.memory, self._code_cache.most_new),
            frames=self._encoder.frame_stack.state(self._frame_cache.memory, self._frame_cache.most_new),
        )
        return FlowState(encoder, self._dit.state(self._speakers, self._dit_cache.memory, self._dit_history))

    def _encoder_prompts(self, voice: Voice[Tensor]) -> tuple[Tensor, Tensor]:
        """Those of the layers at the codes' rate and at the frames', each with one branch."""
        rows = voice.conformer_att_cache.unflatten(-1, (2, -1)).permute(0, 3, 1, 2, 4)[:, :, None]
        code_layers = len(self._encoder.code_stack.layers)
        codes = rows.shape[-2] // 2  # the file holds their rows twice in a row
        return rows[:code_layers, ..., :codes, :], rows[code_layers:]


def _dit_plan(seats: int, windows: Sequence[tuple[int, int, int]], caches: tuple[GroupPlan, ...]) -> DitPlan:
    """`windows` has each one's seat, its frames, and how many of those are not padding."""
    frame_seats: list[int] = []
    frames, rows, streams = [], [], []
    for seat, count, real in windows:
        first = len(frame_seats)
        frame_seats += [seat] * count
        frames += [first + np.arange(count)] * 2
        rows.append(2 * first + np.arange(2 * count).reshape(2, count))
        streams += [(2 * seat + branch, count, real) for branch in range(2)]
    convolution = causal_plan(2 * seats, 3, streams)
    return DitPlan(np.array(frame_seats), np.concatenate(frames), np.hstack(rows), convolution, caches)


def _dit_prompt(voice: Voice[Tensor]) -> Tensor:
    """[step and block, key or value, branch, head, frame, size]"""
    layers = voice.estimator_cnn_cache.shape[1]
    rows: Tensor = voice.estimator_att_cache.unflatten(3, (2, -1)).unflatten(1, (layers, -1))
    return rows.permute(1, 4, 0, 2, 3, 5)


def _dit_history(voice: Voice[Tensor]) -> Tensor:
    """[step and block, convolution, branch, time, width]"""
    rows: Tensor = voice.estimator_cnn_cache.unflatten(3, (2, -1))
    return rows.permute(1, 3, 0, 2, 4)
