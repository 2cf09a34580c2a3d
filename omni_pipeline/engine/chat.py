"""One turn-based chat: messages go in, events come out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from omni_pipeline.engine.session import Session
from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Frame, Message, Tool, ToolCall
from omni_pipeline.inputs import Clip, Language, Part, Reading, Request, Still
from omni_pipeline.llm.form import checked_form
from omni_pipeline.media.framing import check_frame, check_picture, check_sound

_ROLES = ("system", "user", "assistant", "tool")
_SHORTEST_CLIP = INPUT_RATE // 10  # one embedding's worth
_CHINESE = re.compile("[\u3400-\u9fff]")
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


class Chat(Session):
    """Made by `Engine.chat`."""

    _CHANGEABLE = ("sampling", "max_slices", "speech", "seed")

    def ask(
        self,
        messages: Sequence[Message],
        *,
        max_tokens: int | None = None,
        thinking: bool = False,
        thinking_budget: int | None = None,
        tools: Sequence[Tool] = (),
        tool_choice: str | Tool = "auto",
        parallel_calls: bool = True,
        json_schema: Mapping[str, Any] | None = None,
        forget: bool = False,
    ) -> int:
        """Add the messages to the history, and return the turn of the reply, which comes through `events`.

        `max_tokens` counts thoughts too; without it the reply may fill the context. With `forget`, the earlier
        rounds leave the history first.
        """
        if not isinstance(messages, Sequence) or not messages or not all(isinstance(m, Message) for m in messages):
            raise OmniError("a request needs a list of one or more messages")
        for name, count, least in (("max_tokens", max_tokens, 1), ("thinking_budget", thinking_budget, 0)):
            if count is not None and (type(count) is not int or count < least):
                raise OmniError(f"{name} should be a whole number from {least} up, not {count!r}")
        if thinking:
            self._require("thinking")
        form = checked_form(tools, tool_choice, parallel_calls, json_schema)
        if json_schema is not None and self._settings.speech:
            raise OmniError("an answer in JSON cannot be spoken; set speech to false for this chat")
        contents = tuple((message.role, self._content(message, self._settings.max_slices)) for message in messages)
        self._start_clock()
        request = Request(
            messages=contents,
            turn=self._run.inputs,
            settings=self._settings,
            cut=self._count_input(self._run.timeline.now()),
            max_tokens=max_tokens,
            thinking=thinking,
            thinking_budget=thinking_budget,
            form=form,
            calls={place: tuple(message.calls) for place, message in enumerate(messages)},
            forget=forget,
        )
        self._run.push(request, request.turn + 1)
        return request.turn

    def say(self, text: str, *, language: Language | None = None) -> int:
        """Read the text aloud, word for word, and return its turn. Its events are those of a spoken reply.

        `language` is `zh` if the text has a Chinese character, and else `en`. The history stays as it is.
        """
        self._require("speech")
        if not self._settings.speech:
            raise OmniError("this chat's speech is turned off")
        reading = check_reading(text, language)
        if reading.language == "zh":
            self._require("chinese")
        self._start_clock()
        turn = self._run.inputs
        cut = self._count_input(self._run.timeline.now())
        self._run.push(Request(messages=(), turn=turn, settings=self._settings, cut=cut, reading=reading), turn + 1)
        return turn

    def check(
        self,
        messages: Sequence[Message],
        settings: Mapping[str, object] | None = None,
        *,
        max_tokens: int | None = None,
    ) -> None:
        """As `Conversation.check`, for a request."""
        chosen = self._changed(settings or {})
        contents = tuple((message.role, self._content(message, chosen.max_slices)) for message in messages)
        self._require_room(
            Request(messages=contents, turn=0, settings=chosen, cut=lambda: False, max_tokens=max_tokens)
        )

    def end(self) -> None:
        """There are no more requests. The replies are finished, and then `events` ends."""
        self._run.end()

    def _content(self, message: Message, max_slices: int) -> tuple[Part, ...]:
        if message.role not in _ROLES:
            raise OmniError(f"a message's role should be {', '.join(_ROLES)}, not {message.role!r}")
        if message.calls and not (message.role == "assistant" and all(isinstance(c, ToolCall) for c in message.calls)):
            raise OmniError("only the assistant's messages have calls, and each is a ToolCall")
        items = message.content if isinstance(message.content, list | tuple) else [message.content]
        parts = tuple(part for item in items for part in self._parts(item, max_slices))
        for part in parts:
            if not isinstance(part, str):
                self._require("sound" if isinstance(part, Clip) else "pictures")
        return parts

    def _parts(self, item: object, max_slices: int) -> Iterator[Part]:
        """Arrays are copied, since the stages read them after `ask` has returned."""
        if isinstance(item, str):
            yield item
        elif isinstance(item, Frame):
            check_frame(item)
            yield from (Still(picture.copy(), item.max_slices or 1, in_video=True) for picture in item.pictures)
            if len(item.sound):
                yield Clip(item.sound.astype(np.float32), in_video=True)
            if item.text:
                yield item.text
        elif not isinstance(item, np.ndarray):
            raise OmniError(f"a message holds text, sound, pictures and frames, not {type(item).__name__}")
        elif item.ndim > 2:
            yield Still(check_picture(item).copy(), max_slices)
        elif len(check_sound(item, "a message's sound")):
            yield Clip(np.pad(item.astype(np.float32), (0, max(_SHORTEST_CLIP - len(item), 0))))
        else:
            raise OmniError("a message's sound holds no samples")


def language_of(text: str) -> Language:
    return "zh" if _CHINESE.search(text) else "en"


def check_reading(text: str, language: Language | None) -> Reading:
    if not isinstance(text, str) or not any(character.isalnum() for character in text):
        raise OmniError("there is nothing to say: the text should be a string with a letter or a digit in it")
    if found := _NOT_TEXT.search(text):
        raise OmniError(f"the text to say holds U+{ord(found[0]):04X}, which is no character; is it in UTF-8?")
    if language is None:
        language = language_of(text)
    if language not in ("en", "zh"):
        raise OmniError(f"language should be en or zh, not {language!r}")
    return Reading(text.strip(), language)
