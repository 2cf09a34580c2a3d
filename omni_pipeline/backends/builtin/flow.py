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
from omni_pipeline.backends.builtin.seat_caches import batch_sizes, idle_seats
from omni_pipeline.backends.builtin.token_encoder import TokenEncoder
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import END_CODE, MEL_BINS, Bundle
from omni_pipeline.minicpm.interfaces import CodeWindow
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD, WINDOW_CODES
from omni_pipeline.minicpm.voice_file import Voice, voice_shapes, voice_tensors
from omni_pipeline.weights.gguf_file import GgufFile


class _SeatedFlow:
    """The weights and the seats. With fixed shapes every window is padded to `most_codes`, so a graph serves any."""

    def __init__(
        self, encoder: TokenEncoder, dit: Dit, target: Target, voice: Voice[Floats], seats: int, most_codes: int
    ) -> None:
        self._most_codes = most_codes
        self._encoder = encoder
        self._dit = dit
        self.seats = FlowSeats(encoder, dit, target, _upload(voice, target), seats, most_codes)
        self._step = DeviceFunction(self._compute, target, "the flow")

    def run(self, windows: Sequence[CodeWindow], mel: Floats | None = None) -> list[Floats]:
        """The windows are in the order of their seats. `mel` is that of a voice being made, [frames, 80]."""
        codes, noises = [], []
        # In a final window all the codes sound, and their look-ahead is zeros.
        sounded = [window.noise.shape[1] // 2 for window in windows]
        for window, count in zip(windows, sounded, strict=True):
            rows = self.seats.rows(count)
            codes += [*window.codes, *[-1] * (rows + LOOK_AHEAD - len(window.codes))]
            noises.append(np.pad(window.noise.T, ((0, 2 * (rows - count)), (0, 0))))
        plan = self.seats.plan([window.seat for window in windows], sounded)
        frames = self._step(np.array(codes, np.int64), np.concatenate(noises), plan, mel)
        mels = np.split(frames, np.cumsum([len(noise) for noise in noises])[:-1])
        return [each[: 2 * count].T.copy() for each, count in zip(mels, sounded, strict=True)]

    def capture(self) -> None:
        """It leaves every seat as it is, even in the middle of a turn."""
        self._step.capture(map(self._example, batch_sizes(len(self.seats.voices))), self.seats.trial_state())

    def _example(self, size: int) -> tuple[Any, ...]:
        codes = np.arange(size * (self._most_codes + LOOK_AHEAD)) % END_CODE
        noise = np.random.default_rng(0).standard_normal((size * 2 * self._most_codes, MEL_BINS), np.float32)
        return codes, noise, self.seats.trial_plan(range(size)), None

    def _compute(self, codes: Tensor, noise: Tensor, plan: FlowPlan, mel: Tensor | None) -> Tensor:
        condition = self._encoder(codes, self.seats.state.encoder, plan.encoder)
        return self._dit(noise, condition, mel, self.seats.state.dit, plan.dit)


class TorchFlow:
    def __init__(self, bundle: Bundle, target: Target, seats: int = 1) -> None:
        self._bundle = bundle
        self._target = target
        self._files = [bundle["prompt_cache"]] * seats  # each seat's voice
        encoder = TokenEncoder(bundle, target)
        dit = Dit(bundle, target, bundle.ode_steps, seats)  # before the voice, whose size would add to the load's peak
        voice = voice_tensors(bundle, bundle["prompt_cache"], bundle.ode_steps)
        self._flow = _SeatedFlow(encoder, dit, target, voice, seats, WINDOW_CODES)
        self._capture(voice.frames)

    def run(self, windows: Sequence[CodeWindow]) -> list[Floats]:
        idle = idle_seats([window.seat for window in windows], len(self._files), self._target)
        padding = [CodeWindow(seat, [], np.zeros((MEL_BINS, 0), np.float32), final=False) for seat in idle]
        batch = sorted([*windows, *padding], key=lambda window: window.seat)
        mels = {window.seat: mel for window, mel in zip(batch, self._flow.run(batch), strict=True)}
        return [mels[window.seat] for window in windows]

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
        self._captured_frames = frames
        self._flow.capture()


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
    flow.run([CodeWindow(0, codes, noise, final=False)], mel.T)
    return Voice(*map(to_numpy, flow.seats.as_voice(0, mel.shape[1])))
