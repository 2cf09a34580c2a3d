"""Changes to a seeded model, for what its script never does."""

import itertools

import numpy as np

from omni_pipeline.backends.builtin.hift import Hift
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.minicpm.samplers import TokenSampler
from omni_pipeline.weights.gguf_file import GgufFile


def never_stop_talking(monkeypatch, model):
    """Every unit is the same one letter, and the turn never ends."""
    ids = Vocabulary(GgufFile(model))
    letter = next(token for token in itertools.count() if ids.piece(token) == b"_")
    script = itertools.cycle([ids["<|speak|>"], letter, ids["<|chunk_eos|>"]])
    monkeypatch.setattr(TokenSampler, "__call__", lambda *_: next(script))


def mute_vocoder(monkeypatch):
    """Silence of the right length, which also saves most of the tiny bundle's arithmetic."""
    monkeypatch.setattr(Hift, "run", lambda _, mel, *rest: tuple(np.zeros((2, 480 * mel.shape[1]), np.float32)))
