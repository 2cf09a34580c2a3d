"""What a recipe's first stages are handed: an opening, then steps of duplex or requests of chat."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from omni_pipeline.events import Floats, Frame, Picture, Tool, ToolCall
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile


@dataclass(frozen=True)
class Opening:
    """How a conversation begins. Its stages are made from this, and it goes to the LLM ahead of the first input."""

    settings: Settings
    duplex: bool
    raw_prompt: tuple[str, str] | None = None
    reference: Floats | None = None  # samples, for the LLM's prompt
    voice: Floats | Path | GgufFile | None = None  # as it was asked for
    prompt_cache: GgufFile | None = None  # that voice as the flow takes it
    notices: tuple[str, ...] = ()

    def noting(self, notice: str) -> Opening:
        return replace(self, notices=(*self.notices, notice))

    def noting_unused(self, engine: str, unused: Sequence[str] = ()) -> Opening:
        """Add the notice of an engine that takes neither kind of voice, nor the `unused` settings."""
        names = []
        if self.reference is not None:
            names.append("a reference")
        if self.voice is not None:
            names.append("a voice")
        names += unused
        return self.noting(f"{engine} has no use for {', '.join(names)}") if names else self


@dataclass(frozen=True, kw_only=True)
class Step(Frame):
    """A whole frame, with the settings that held when it was pushed."""

    settings: Settings
    cut: Callable[[], bool]  # has there been an interruption since?


@dataclass(frozen=True)
class Clip:
    samples: Floats
    in_video: bool = False


@dataclass(frozen=True)
class Still:
    picture: Picture
    max_slices: int
    in_video: bool = False


Part = str | Clip | Still
Language = Literal["en", "zh"]


@dataclass(frozen=True)
class Reading:
    """A text to speak word for word."""

    text: str
    language: Language


@dataclass(frozen=True)
class Form:
    """What a reply may be besides free text."""

    tools: tuple[Tool, ...] = ()  # that the model is told of
    callable: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = False  # one reply may hold several calls
    schema: Mapping[str, Any] | None = None  # of the answer, which is then JSON


@dataclass(frozen=True, kw_only=True)
class Request:
    """Messages to add to the history, and how to reply to them."""

    messages: tuple[tuple[str, tuple[Part, ...]], ...]  # each a role and its content
    turn: int
    settings: Settings
    cut: Callable[[], bool]
    max_tokens: int | None = None
    thinking: bool = False
    thinking_budget: int | None = None
    form: Form = Form()
    calls: Mapping[int, Sequence[ToolCall]] = field(default_factory=dict)  # by their message's place
    forget: bool = False  # the earlier rounds leave the history first
    reading: Reading | None = None  # in place of messages and a reply; it does not join the history

    def parts(self) -> Iterator[Part]:
        return (part for _, parts in self.messages for part in parts)
