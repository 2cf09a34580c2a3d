import functools
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from omni_pipeline import Decision, Frame, Speech
from omni_pipeline.runtime.batch import Call, answer_calls

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
REPLY = "Hello there, friend this voice is only a scripted test of the whole pipeline."


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def loud(seconds):
    return np.random.default_rng(0).normal(0, 0.1, round(seconds * 16000)).astype(np.float32)


def quiet(seconds):
    return np.zeros(round(seconds * 16000), np.float32)


def write_wav(path, *parts):
    soundfile.write(path, np.concatenate(parts), 16000)
    return path


def converse(engine, *parts, interval_ms=0, finish_reply=False):
    """Every event of one conversation. A part is a frame, or sound."""
    frames = [part if isinstance(part, Frame) else Frame(part) for part in parts]
    with engine.start() as conversation:
        conversation.play(frames, interval_ms, finish_reply)
        return list(conversation.events())


@functools.cache
def _whisper():
    from transformers import pipeline

    return pipeline("automatic-speech-recognition", "openai/whisper-base", device="cpu")


def transcribe(samples, rate):
    """By transformers, so that none of our code judges our speech."""
    sound = soxr.resample(np.asarray(samples, np.float32), rate, 16000)
    return _whisper()(sound, generate_kwargs={"language": "en", "num_beams": 1})["text"]


def results_of(stage_work):
    """What a stage's generator yields, with its calls answered here and now."""
    results = []
    for result in stage_work:
        if isinstance(result, Call):
            answer_calls([result])
        else:
            results.append(result)
    return results


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def text_of(events):
    return "".join(event.text for event in only(Decision, events))


def speech_of(events):
    return np.concatenate([event.samples for event in only(Speech, events)])
