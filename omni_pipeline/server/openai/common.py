"""What OpenAI's two protocols share: the model's name, errors, sound and pictures, as its clients spell them."""

from __future__ import annotations

import base64
import io

import av
import numpy as np

from omni_pipeline import ContextError, Engine, OmniError
from omni_pipeline.events import Floats, Picture
from omni_pipeline.server.errors import error_body
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.wire import Json

PCM_RATE = 24_000  # of "pcm16" and "audio/pcm", and of every engine's speech
_FILES = {  # container and codec
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
}


def model_name(engine: Engine) -> str:
    return engine.settings.model.name.removesuffix(".gguf") if engine.settings.model else "lite"


def error_object(error: Exception) -> Json:
    """An error with OpenAI's `code`, by which client libraries know to shorten their history."""
    return {**error_body(error), "code": "context_length_exceeded" if isinstance(error, ContextError) else None}


def read_image(url: str, what: str, intake: Intake) -> Picture:
    if not url.startswith("data:"):
        raise OmniError(f"{what} should be a data: URL; this server fetches nothing and opens no path")
    return intake.picture(url, what)


def read_pcm(text: str, what: str) -> Floats:
    """The samples, still at `PCM_RATE`."""
    try:
        return np.frombuffer(base64.b64decode(text, validate=True), "<i2").astype(np.float32) / np.float32(32768)
    except ValueError:
        raise OmniError(f"{what} should be base64 of whole 16-bit samples: mono, 24 kHz, with no header") from None


def write_sound(samples: Floats, kind: str = "pcm16") -> str:
    pcm = (np.clip(samples, -1, 1) * 32767).round().astype("<i2")
    if kind == "pcm16" or not len(pcm):
        return base64.b64encode(pcm.tobytes()).decode()
    file = io.BytesIO()
    file_format, codec = _FILES[kind]
    with av.open(file, "w", file_format) as container:
        stream = container.add_stream(codec, PCM_RATE, layout="mono")
        assert isinstance(stream, av.AudioStream)
        frame = av.AudioFrame.from_ndarray(pcm[None], "s16", "mono")
        frame.sample_rate = PCM_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return base64.b64encode(file.getvalue()).decode()
