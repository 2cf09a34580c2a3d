"""The sampling fields that the judge and the Demo send, as settings."""

from __future__ import annotations

from omni_pipeline import Engine
from omni_pipeline.server.errors import Wire
from omni_pipeline.settings.loading import Choice, load_settings

_SETTINGS = {
    "seed": "seed",
    "force_listen_count": "force_listen_count",
    "temperature": "sampling.temperature",
    "top_k": "sampling.top_k",
    "top_p": "sampling.top_p",
    "length_penalty": "sampling.length_penalty",
    "listen_prob_scale": "sampling.listen_prob_scale",
    "max_new_speak_tokens_per_chunk": "sampling.max_unit_tokens",
    "text_repetition_penalty": "sampling.repetition_penalty",
    "text_repetition_window_size": "sampling.repetition_window",
    "tts_temperature": "sampling.tts_temperature",
}
_REPLY_TOKENS = 1024


class Knobs(Wire):
    seed: int | None = None
    force_listen_count: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    length_penalty: float | None = None
    listen_prob_scale: float | None = None
    max_new_speak_tokens_per_chunk: int | None = None
    text_repetition_penalty: float | None = None
    text_repetition_window_size: int | None = None
    tts_temperature: float | None = None

    def settings(self) -> dict[str, object]:
        """Checked now, so that a bad value costs the client nothing that it has."""
        given = self.model_dump(include=set(_SETTINGS), exclude_none=True)
        choices = [Choice(_SETTINGS[field], value, field) for field, value in given.items()]
        load_settings(choices=choices, environ={})
        return {choice.name: choice.value for choice in choices}


def reply_tokens(engine: Engine) -> int:
    """The bound on a chat reply whose client names none."""
    return min(_REPLY_TOKENS, engine.settings.context // 4 or _REPLY_TOKENS)
