"""Drives one stage's module with a conformance case's arrays. docs/conformance.md lists them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.backends.placing import place
from omni_pipeline.devices.ascend.fallback import refuse_cpu_fallback
from omni_pipeline.events import Floats
from omni_pipeline.minicpm import stages
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.interfaces import Backend, CodeWindow
from omni_pipeline.minicpm.token2wav import TAIL_SAMPLES
from omni_pipeline.settings import Settings

Arrays = dict[str, NDArray[Any]]


def probe(module: str, backend: Backend, bundle: Bundle, settings: Settings, inputs: Arrays) -> Arrays:
    """Open, warm up and reset the stage as a pipeline does, here on the calling thread."""
    kind, drive = MODULES[module]
    if settings.device != "auto" and not settings.stage(module).device:  # the vocoder would stay on the CPU
        settings = settings.changed({f"stages.{module}.device": settings.device})
    stage, placement = kind(backend, bundle, settings), place(settings, [module])[module]
    placement.pin()
    try:
        with refuse_cpu_fallback():
            stage.open(placement)
            stage.warm_up()
        stage.reset()
        return drive(stage, inputs)
    finally:
        stage.close()


def _samples(pcm: NDArray[np.int16]) -> Floats:
    return pcm.astype(np.float32) / np.float32(32768)


def _apm(stage: stages.ApmStage, case: Arrays) -> Arrays:
    if "reference_pcm" in case:
        mel, embeddings = stage.hearing.clip(_samples(case["reference_pcm"]))
        return {"mel": mel, "embeddings": embeddings}
    chunks = [stage.hearing.second(_samples(pcm)) for pcm in case["pcm"]]
    mels = [np.pad(mel, ((0, 0), (0 if index else 2, 0))) for index, (mel, _) in enumerate(chunks)]
    return {"mel": np.stack(mels)[case["keep"]], "embeddings": np.stack([each for _, each in chunks])[case["keep"]]}


def _vpm(stage: stages.VpmStage, case: Arrays) -> Arrays:
    sight = stage.sight
    tiles = sight.tiles(case["image"], int(case["max_slices"]))
    grids = np.array([(tile.height, tile.width) for tile in tiles], np.int32) // sight.patch
    return {"embeddings": np.stack([sight.encode(tile) for tile in tiles]), "grids": grids}


def _llm(stage: stages.LlmStage, case: Arrays) -> Arrays:
    model, tokens = stage.model, case["tokens"]
    rows = model.embed(np.maximum(tokens, 0).tolist())
    rows[tokens < 0] = case["embeddings"][: np.count_nonzero(tokens < 0)]
    hidden, logits = [], []
    for step, part in enumerate(np.split(rows, np.cumsum(case["steps"]))[:-1]):
        for _, first, count in (drop for drop in case["drops"].tolist() if drop[0] == step):
            model.forget(first, count)
        model.feed(part, hidden=True)
        hidden.append(model.hidden())
        logits.append(model.logits())
    every = np.stack(logits)
    return {
        "hidden": np.stack(hidden),
        "logits": every[:, case["logit_ids"]],
        "argmax": every.argmax(1).astype(np.int32),
    }


def _tts(stage: stages.TtsStage, case: Arrays) -> Arrays:
    speaker, ends = stage.speaker, np.cumsum(case["lengths"])
    conditions: list[Floats] = []
    logits: list[Floats] = []

    def replay(codes: NDArray[np.int32], scores: Floats, drawn: list[int]) -> int:
        logits.append(scores)
        return int(codes[len(drawn)])

    for tokens, hidden, codes in zip(
        np.split(case["tokens"], ends), np.split(case["hidden"], ends), case["codes"], strict=False
    ):
        condition = speaker.condition(tokens.tolist(), list(hidden))
        conditions += [condition, speaker.audio_bos]
        speaker.speak(condition, partial(replay, codes))
        speaker.window.feed(condition[:0])  # a conversation never needs the logits after a chunk's last code
        logits.append(stage.decoder.logits())
    return {"condition": np.concatenate(conditions), "logits": np.stack(logits).reshape(len(ends), -1, len(logits[0]))}


def _windows(case: Arrays, name: str) -> Iterator[tuple[int, NDArray[Any], Floats, bool]]:
    """Each window's number, its input, its noise, and whether it is the last."""
    count = max(sum(key.startswith(f"{name}_") for key in case), 1)
    for index in range(count):
        yield index, case[f"{name}_{index}"], case[f"noise_{index}"].astype(np.float32), index == count - 1


def _flow(stage: stages.FlowStage, case: Arrays) -> Arrays:
    windows = [CodeWindow(0, codes.tolist(), noise, final) for _, codes, noise, final in _windows(case, "tokens")]
    return {f"mel_{n}": stage.flow.run([window])[0] for n, window in enumerate(windows)}


def _vocoder(stage: stages.VocoderStage, case: Arrays) -> Arrays:
    windows = _windows(case, "mel")
    waves = [stage.stream.push(mel.astype(np.float32), noise, final) for _, mel, noise, final in windows]
    if len(waves) > 1:
        waves[0] = np.pad(waves[0], (TAIL_SAMPLES, 0))  # the makers' leading zeros
    return {f"wave_{index}": wave for index, wave in enumerate(waves)}


MODULES: dict[str, tuple[type[stages.ModelStage], Callable[[Any, Arrays], Arrays]]] = {
    "apm": (stages.ApmStage, _apm),
    "vpm": (stages.VpmStage, _vpm),
    "llm": (stages.LlmStage, _llm),
    "tts": (stages.TtsStage, _tts),
    "flow": (stages.FlowStage, _flow),
    "vocoder": (stages.VocoderStage, _vocoder),
}
