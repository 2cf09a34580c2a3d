"""An engine's other voices. Of those that conversations bring as clips, the last few stay in the cache."""

from __future__ import annotations

import hashlib
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import soxr

from omni_pipeline.backends.placing import place
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.inputs import Opening
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.token2wav import OUTPUT_RATE
from omni_pipeline.minicpm.voice_file import VERSION, check_voice, hold_voice
from omni_pipeline.settings import Settings
from omni_pipeline.voices.making import LONGEST_CLIP_S, clip_problem, make_voice, read_source, run_flow
from omni_pipeline.voices.models import MODELS, MODELS_NEEDED, find_models
from omni_pipeline.weights.cache import derived
from omni_pipeline.weights.gguf_file import GgufFile

_KEPT = 4  # of 200 MB or more each


class VoiceStore:
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._bundle = bundle
        self._settings = settings
        self._lock = threading.Lock()  # one voice is made at a time, and none is removed before it has been opened
        self._opened = WeakValueDictionary[tuple[Path, int], GgufFile]()  # by date. A seat knows its voice by identity
        self._last: dict[str, Path] = {}  # spares the next conversation the check of the whole file
        find_models(bundle, settings.voice_models)  # a wrong folder is refused now

    def resolve(self, opening: Opening) -> Opening:
        """Give the opening a checked prompt cache, or a notice of why it has none."""
        voice = opening.voice
        may_speak = opening.settings.speech if opening.duplex else self._settings.speech  # a chat can turn speech on
        if voice is None or not may_speak:
            return opening
        if isinstance(voice, GgufFile):
            check_voice(self._bundle, voice, self._bundle.ode_steps)
            return replace(opening, prompt_cache=voice)
        if isinstance(voice, Path):
            return replace(opening, prompt_cache=self._open(voice))
        clip = voice[: LONGEST_CLIP_S * INPUT_RATE].astype(np.float32)
        if problem := clip_problem(clip):
            return opening.noting(f"the voice is not used, since {problem}")
        models = find_models(self._bundle, self._settings.voice_models)
        if models is None:
            return opening.noting(f"the voice is not used, since that {MODELS_NEEDED}")
        if len(clip) < len(voice):
            opening = opening.noting(f"only the voice's first {LONGEST_CLIP_S} s are used")
        with self._lock:
            return replace(opening, prompt_cache=self._open(self._cached(clip, models)))

    def make(self, source: Floats | Path) -> GgufFile:
        """A voice that is on no disk, and lasts for as long as something refers to it."""
        bundle, threads = self._bundle, self._threads()
        with self._lock:
            prompt = read_source(source, bundle, self._settings.voice_models, threads)
            voice = run_flow(bundle, prompt, bundle.ode_steps, threads)
        return hold_voice(source if isinstance(source, Path) else Path("the voice"), bundle, voice)

    def _threads(self) -> int:
        return place(self._settings, ["flow"])["flow"].threads

    def _open(self, path: Path) -> GgufFile:
        file = GgufFile(path)
        check_voice(self._bundle, file, self._bundle.ode_steps)
        return self._opened.setdefault((path, path.stat().st_mtime_ns), file)

    def _cached(self, clip: Floats, models: Path) -> Path:
        bundle, steps = self._bundle, self._bundle.ode_steps
        stamps = [(models / name).stat().st_mtime_ns for name in MODELS]
        name = f"voice-{hashlib.sha256(f'{steps} {stamps}'.encode() + clip.tobytes()).hexdigest()[:16]}.gguf"
        if name in self._last and self._last[name].exists():
            return self._last[name]

        def write(path: Path) -> None:
            threads = self._threads()
            make_voice(path, bundle, models, (clip, soxr.resample(clip, INPUT_RATE, OUTPUT_RATE)), steps, threads)

        path = derived(bundle["flow_matching"].path, name, VERSION, write)
        self._last = {name: path}
        with suppress(OSError):  # the cache may be read-only, or another process may be clearing it too
            Path(f"{path}.seal").touch()
            for seal in sorted(path.parent.glob("*-voice-*.seal"), key=lambda each: each.stat().st_mtime_ns)[:-_KEPT]:
                for stale in list(path.parent.glob(f"{seal.stem}*")):
                    stale.unlink()
        return path
