"""Drives one module with a conformance case's arrays. docs/conformance.md lists them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.devices.ascend.fallback import refuse_cpu_fallback
from omni_pipeline.events import Floats
from omni_pipeline.llm.decoder import Position
from omni_pipeline.llm.sampling import DrawRules
from omni_pipeline.llm.seat import Seat
from omni_pipeline.minicpm.input_stages import ApmModule, VpmModule
from omni_pipeline.minicpm.interfaces import CodeWindow
from omni_pipeline.minicpm.llm_stages import LlmModule
from omni_pipeline.minicpm.speaker import Speaker
from omni_pipeline.minicpm.speech_stages import FlowModule, TtsModule, VocoderModule
from omni_pipeline.minicpm.token2wav import TAIL_SAMPLES, WaveStream
from omni_pipeline.recipes import require_minicpm
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.runtime.batch import Computing, alone
from omni_pipeline.settings import Sampling, Settings

Arrays = dict[str, NDArray[Any]]


def probed_model(settings: Settings, stages: Sequence[str] | None, purpose: str) -> Minicpm:
    """The model that a conversation would run, cut down to `stages`, and with the vocoder on the device too."""
    vocoder = {"stages.vocoder.device": settings.stages.vocoder.device or settings.device}
    model = require_minicpm(settings.changed(vocoder), purpose)
    if stages:
        model.stages = [name for name in model.sources if name in stages]
    return model


def probe(model: Minicpm, stage: str, inputs: Arrays) -> Arrays:
    """Load and warm up the stage's module as a pipeline does, here on the calling thread, and drive it."""
    load, placement = model.loader(stage), model.placements[stage]
    placement.pin()
    with refuse_cpu_fallback():
        module = load(placement)
    try:
        with refuse_cpu_fallback():
            module.warm_up()
        return PROBES[stage](module, inputs)
    finally:
        module.close()


def _samples(pcm: NDArray[np.int16]) -> Floats:
    return pcm.astype(np.float32) / np.float32(32768)


def _apm(module: ApmModule, case: Arrays) -> Arrays:
    hearing = module.hearing(seat=0)
    if "reference_pcm" in case:
        mel, embeddings = alone(hearing.clip(_samples(case["reference_pcm"])))
        return {"mel": mel, "embeddings": embeddings}
    seconds = [alone(hearing.second(_samples(pcm))) for pcm in case["pcm"]]
    mels = [mel for mel, _ in seconds]
    mels[0] = np.pad(mels[0], ((0, 0), (2, 0)))  # it lacks the two frames of context that the later ones have
    return {"mel": np.stack(mels)[case["keep"]], "embeddings": np.stack([each for _, each in seconds])[case["keep"]]}


def _vpm(module: VpmModule, case: Arrays) -> Arrays:
    sight = module.sight
    tiles = sight.tiles(case["image"], int(case["max_slices"]))
    grids = np.array([(tile.height, tile.width) for tile in tiles], np.int32) // sight.patch
    return {"embeddings": np.stack([sight.encode(tile) for tile in tiles]), "grids": grids}


def _llm(module: LlmModule, case: Arrays) -> Arrays:
    seat = module.caches[0]
    seat.clear()
    positions: list[Position] = case["tokens"].tolist()
    for index, place in enumerate(np.flatnonzero(case["tokens"] < 0)):
        positions[place] = case["embeddings"][index]
    outputs = []
    for step, count in enumerate(case["steps"].tolist()):
        for before_step, first, dropped in case["drops"].tolist():
            if before_step == step:
                seat.forget(first, dropped)
        outputs.append(alone(seat.feed(positions[:count], hidden=True)))
        del positions[:count]
    logits = np.stack([output.logits for output in outputs])
    return {
        "hidden": np.stack([output.hidden for output in outputs]),
        "logits": logits[:, case["logit_ids"]],
        "argmax": logits.argmax(1).astype(np.int32),
    }


class _ReplayingSeat(Seat):
    """Gives the case's codes in place of drawing any, and keeps the logits that they would have been drawn from."""

    def __init__(self, module: TtsModule, codes: Sequence[int]) -> None:
        super().__init__(module.decoder, 0)
        self.logits: list[Floats] = []
        self._codes = list(codes)

    def generate(
        self, positions: Sequence[Position], rules: DrawRules, recent: Sequence[int], uniforms: NDArray[np.float64]
    ) -> Computing[list[int]]:
        output = yield from self.feed(positions)
        self.logits.append(output.logits)
        return [self._codes.pop(0)]


def _tts(module: TtsModule, case: Arrays) -> Arrays:
    seat = _ReplayingSeat(module, case["codes"].ravel().tolist())
    seat.clear()
    speaker = Speaker(seat, module.conditioner, np.random.default_rng(0))
    ends = np.cumsum(case["lengths"])
    rows: list[Floats] = []
    for tokens, hidden in zip(np.split(case["tokens"], ends[:-1]), np.split(case["hidden"], ends[:-1]), strict=True):
        condition = module.conditioner(tokens.tolist(), list(hidden))
        rows += [*condition, module.conditioner.audio_bos]
        alone(speaker.speak(condition, last=False, sampling=Sampling()))
        # A conversation never needs the logits after a chunk's last code.
        seat.logits.append(alone(speaker.window.feed([])).logits)
    return {"condition": np.stack(rows), "logits": np.stack(seat.logits).reshape(len(ends), -1, len(seat.logits[0]))}


def _windows(case: Arrays, name: str) -> Iterator[tuple[NDArray[Any], Floats, bool]]:
    """Each window's input, its noise, and whether it is the last."""
    count = max(sum(key.startswith(f"{name}_") for key in case), 1)
    for index in range(count):
        yield case[f"{name}_{index}"], case[f"noise_{index}"].astype(np.float32), index == count - 1


def _flow(module: FlowModule, case: Arrays) -> Arrays:
    module.flow.clear(0)
    windows = [CodeWindow(0, codes.tolist(), noise, final) for codes, noise, final in _windows(case, "tokens")]
    return {f"mel_{index}": module.flow.run([window])[0] for index, window in enumerate(windows)}


def _vocoder(module: VocoderModule, case: Arrays) -> Arrays:
    stream = WaveStream(module.vocoder)
    waves = [stream.push(mel.astype(np.float32), noise, final) for mel, noise, final in _windows(case, "mel")]
    if len(waves) > 1:
        waves[0] = np.pad(waves[0], (TAIL_SAMPLES, 0))  # the makers' leading zeros
    return {f"wave_{index}": wave for index, wave in enumerate(waves)}


PROBES: dict[str, Callable[[Any, Arrays], Arrays]] = {
    "apm": _apm,
    "vpm": _vpm,
    "llm": _llm,
    "tts": _tts,
    "flow": _flow,
    "vocoder": _vocoder,
}
