"""The flow: windows of speech codes through the token encoder and the DiT, from a voice's prompt cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.device_function import DeviceFunction
from omni_pipeline.backends.builtin.dit import Dit
from omni_pipeline.backends.builtin.flow_seats import FlowPlan, FlowSeats
from omni_pipeline.backends.builtin.layers import Target, to_numpy
from omni_pipeline.backends.builtin.token_encoder import TokenEncoder
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import MEL_BINS, Bundle
from omni_pipeline.minicpm.interfaces import CodeWindow
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD, WINDOW_CODES
from omni_pipeline.minicpm.voice_file import Voice, voice_shapes, voice_tensors
from omni_pipeline.weights.gguf_file import GgufFile


class _SeatedFlow:
    """The weights and the seats. With fixed shapes every window is padded to `most_codes`, so one graph serves all."""

    def __init__(
        self, encoder: TokenEncoder, dit: Dit, target: Target, voice: Voice[Floats], seats: int, most_codes: int
    ) -> None:
        self._target = target
        self._most_codes = most_codes
        self._encoder = encoder
        self._dit = dit
        self.seats = FlowSeats(encoder, dit, target, _upload(voice, target), seats, most_codes)
        self.compute = DeviceFunction(self._compute, target, "the flow")

    def arguments(self, seat: int, codes: Sequence[int], noise: Floats) -> tuple[Any, ...]:
        """Those of `compute`, for the seat's next window."""
        sounded = noise.shape[1] // 2  # in a final window that is all the codes, and their look-ahead is zeros
        rows = self._most_codes if self._target.fixed else sounded
        padded_codes = np.pad(np.array(codes, np.int64), (0, rows + LOOK_AHEAD - len(codes)), constant_values=-1)
        padded_noise = np.pad(noise.T, ((0, 2 * (rows - sounded)), (0, 0)))
        return seat, padded_codes, padded_noise, self.seats.plan(seat, sounded)

    def _compute(self, seat: int, codes: Tensor, noise: Tensor, plan: FlowPlan, mel: Tensor | None = None) -> Tensor:
        state = self.seats.states[seat]
        condition = self._encoder(codes, state.encoder, plan.encoder)
        return self._dit(noise, condition, mel, state.dit, plan.dit).T


class TorchFlow:
    def __init__(self, bundle: Bundle, target: Target, seats: int = 1) -> None:
        self._bundle = bundle
        self._target = target
        self._files = [bundle["prompt_cache"]] * seats  # each seat's voice
        encoder = TokenEncoder(bundle, target)
        dit = Dit(bundle, target, bundle.ode_steps)  # before the voice, whose size would add to the load's peak
        voice = voice_tensors(bundle, bundle["prompt_cache"], bundle.ode_steps)
        self._flow = _SeatedFlow(encoder, dit, target, voice, seats, WINDOW_CODES)
        self._capture(voice.frames)

    def run(self, windows: Sequence[CodeWindow]) -> list[Floats]:
        mels = []
        for window in windows:
            mel = self._flow.compute(*self._flow.arguments(window.seat, window.codes, window.noise))
            mels.append(np.ascontiguousarray(mel[:, : window.noise.shape[1]]))
        return mels

    def clear(self, seat: int) -> None:
        self._flow.seats.clear(seat)

    def use(self, seat: int, voice: GgufFile) -> None:
        if voice is self._files[seat]:
            self.clear(seat)
            return
        if voice in self._files:  # seats with one voice share its prompt
            tensors = self._flow.seats.voices[self._files.index(voice)]
        else:
            tensors = _upload(voice_tensors(self._bundle, voice, self._bundle.ode_steps), self._target)
        self._flow.seats.use(seat, tensors)
        self._files[seat] = voice
        if tensors.frames > self._captured_frames:  # the caches have moved
            self._capture(tensors.frames)

    def _capture(self, frames: int) -> None:
        """The examples are all padding, which leaves a seat as it is, even in the middle of a turn."""
        self._captured_frames = frames
        no_noise = np.zeros((MEL_BINS, 0), np.float32)
        self._flow.compute.capture(self._flow.arguments(seat, [], no_noise) for seat in range(len(self._files)))


def _upload(voice: Voice[Floats], target: Target) -> Voice[Tensor]:
    tensors = Voice(*(torch.from_numpy(values).to(target.device) for values in voice))
    return tensors._replace(estimator_att_cache=tensors.estimator_att_cache.to(target.dtype))


def prompt_state(
    bundle: Bundle, target: Target, steps: int, codes: Sequence[int], speaker: Floats, mel: Floats, noise: Floats
) -> Voice[Floats]:
    """A new prompt cache: the state after one window of N + 3 codes, with mel and noise [80, 2 N]."""
    empty = Voice(*(np.zeros(shape, np.float32) for shape in voice_shapes(bundle, steps, frames=0)))
    most_codes = len(codes) - LOOK_AHEAD
    encoder = TokenEncoder(bundle, target)
    dit = Dit(bundle, target, steps)
    flow = _SeatedFlow(encoder, dit, target, empty._replace(spk_cb=speaker), seats=1, most_codes=most_codes)
    flow.compute(*flow.arguments(0, codes, noise), mel.T.copy())
    return Voice(*map(to_numpy, flow.seats.as_voice(0, mel.shape[1])))
