"""Reading sentences aloud into WAV files, each in the voice of its clip."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from omni_pipeline import Engine, Finished, OmniError, Options, Speech
from omni_pipeline.evaluation.items import Row, Sentence
from omni_pipeline.evaluation.suites import MINICPM
from omni_pipeline.files import replacing
from omni_pipeline.inputs import Language
from omni_pipeline.media.recording import read_voice
from omni_pipeline.media.wav import WavWriter


def cloning(engine: Engine, clip: Path, prompt_bundle: Path | None = None) -> Options:
    """The clip is used twice: in the LLM's prompt, and to prime the flow."""
    return Options(reference=read_voice(clip), voice=engine.make_voice(prompt_bundle or clip))


def speak(engine: Engine, options: Options, text: str, language: Language, path: Path) -> float:
    """Write the file, whole or not at all, and return its seconds. A new chat restarts the random streams."""
    rate = engine.describe()["output_rate"]
    with engine.chat(options=options) as chat, replacing(path) as partial, partial.open("w+b", buffering=0) as file:
        wav = WavWriter(file, rate)
        chat.say(text, language=language)
        for event in chat.events():
            if isinstance(event, Speech):
                wav.append(event.samples)
            elif isinstance(event, Finished):
                return float(wav.length / rate)
        raise OmniError("the engine was closed")


def wav_path(folder: Path, sentence: Sentence) -> Path:
    return folder / f"{sentence.id}.wav"


def speak_sentences(engine: Engine, language: Language, folder: Path, sentences: Sequence[Sentence]) -> Iterator[Row]:
    """A row, without a score, for each of one clip's sentences. Its voice is made once."""
    clip = sentences[0].clip
    options = Options()
    if clip and engine.describe()["engine"] == MINICPM:
        try:
            options = cloning(engine, clip)
        except OmniError as error:
            yield from (sentence.row(fault="data", error=str(error)) for sentence in sentences)
            return
    for sentence in sentences:
        began = time.perf_counter()
        try:
            seconds = speak(engine, options, sentence.text, language, wav_path(folder, sentence))
        except OmniError as error:
            yield sentence.row(fault="engine", error=str(error), wer=1.0)  # not a word was said
            continue
        yield sentence.row(text=sentence.text, speech_s=round(seconds, 3), took_s=round(time.perf_counter() - began, 3))
