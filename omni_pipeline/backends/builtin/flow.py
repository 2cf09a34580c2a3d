"""The flow: windows of speech codes through the token encoder and the DiT, from a voice's prompt cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from omni_pipeline.backends.builtin.dit import Dit
from omni_pipeline.backends.builtin.layers import Target, TensorSource, Weights, to_numpy
from omni_pipeline.backends.builtin.step import Step
from omni_pipeline.backends.builtin.token_encoder import TokenEncoder
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import MEL_BINS, Bundle
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD, WINDOW_CODES


class _Network:
    """With fixed shapes, every window is padded to `most_codes`, so one graph serves them all."""

    def __init__(self, bundle: Bundle, target: Target, steps: int, most_codes: int) -> None:
        self._target, self._most_codes = target, most_codes
        self._encoder, self._dit = TokenEncoder(bundle, target), Dit(bundle, target, steps)

    def _load(self, voice: TensorSource) -> None:
        prompt = Weights(voice, self._target, "prompt_cache.")
        self._dit.use(prompt, self._encoder.use(prompt, self._most_codes), 2 * self._most_codes)

    def _plan(self, codes: Sequence[int], noise: Floats, mel: Floats | None = None) -> tuple[Any, ...]:
        sounded = noise.shape[1] // 2
        rows = self._most_codes if self._target.fixed else sounded
        padded = np.pad(np.array(codes, np.int64), (0, rows + LOOK_AHEAD - len(codes)), constant_values=-1)
        start = np.pad(noise.T, ((0, 2 * (rows - sounded)), (0, 0)))
        return padded, start, mel, *self._dit.plan(2 * sounded), *self._encoder.plan(sounded)

    def _window(self, codes: Tensor, noise: Tensor, mel: Tensor | None, *plans: Any) -> Tensor:
        return self._dit(noise, self._encoder(codes, *plans[3:]), mel, *plans[:3]).T


class TorchFlow(_Network):
    def __init__(self, bundle: Bundle, target: Target) -> None:
        super().__init__(bundle, target, bundle.ode_steps, WINDOW_CODES)
        self.use(bundle["prompt_cache"])

    def use(self, voice: TensorSource) -> None:
        self._load(voice)
        self._step = Step(self._window, self._target, [self._plan([0], np.zeros((MEL_BINS, 2), np.float32))])
        self.reset()

    def reset(self) -> None:
        self._encoder.reset()
        self._dit.reset()

    def run(self, codes: Sequence[int], noise: Floats, final: bool) -> Floats:
        # The noise's length says how many codes are sounded. In a final window that is all, with zeros after them.
        return np.ascontiguousarray(self._step(*self._plan(codes, noise))[:, : noise.shape[1]])


class _NoPrompt:
    """A prompt cache of no frames."""

    def __init__(self, speaker: Floats) -> None:
        self._speaker = speaker

    def floats(self, name: str, *shape: int) -> Floats:
        return self._speaker if name.endswith("spk_cb") else np.zeros([max(size, 0) for size in shape], np.float32)


class _PromptMaker(_Network):
    def make(self, codes: Sequence[int], speaker: Floats, mel: Floats, noise: Floats) -> dict[str, Floats]:
        self._load(_NoPrompt(speaker))
        Step(self._window, self._target)(*self._plan(codes, noise, mel.T.copy()))
        state = self._encoder.state(mel.shape[1]) | self._dit.state(mel.shape[1])
        return {"spk_cb": speaker} | {name: to_numpy(values) for name, values in state.items()}


def prompt_state(
    bundle: Bundle, target: Target, steps: int, codes: Sequence[int], speaker: Floats, mel: Floats, noise: Floats
) -> dict[str, Floats]:
    """The tensors of a new prompt cache: the state after one window of N + 3 codes, with mel and noise [80, 2 N]."""
    return _PromptMaker(bundle, target, steps, len(codes) - LOOK_AHEAD).make(codes, speaker, mel, noise)
