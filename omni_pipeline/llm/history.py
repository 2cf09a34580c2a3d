"""The LLM's side of a chat: the messages so far, and which of them still fit the context."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from omni_pipeline.errors import ContextError
from omni_pipeline.events import Finished
from omni_pipeline.inputs import Clip, Request, Still
from omni_pipeline.llm.decoder import Output, Position
from omni_pipeline.llm.layout import Entry, Layout, text_entries
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.llm.writer import Writer
from omni_pipeline.runtime.stage import Drain, Lap

_LONGEST_TOKEN = 256  # characters. Text that cannot fit even so is refused without being tokenized
_ROOM_FOR_REPLY = 512  # what old rounds make way for when no max_tokens is given
_CLIP_MARKUP = 3  # the most tokens that a layout puts around a clip's embeddings
_STILL_MARKUP = 16


def check_fit(least: int, context: int) -> None:
    """Refuse, before the work of encoding it, what needs `least` positions or more. Context 0 is not known yet."""
    if context and least >= context:
        raise ContextError(f"the request takes {least} tokens or more, and the context holds {context}; raise -c")


def _with_calls(entries: Sequence[Entry], request: Request) -> list[Entry]:
    return [replace(entry, calls=request.calls.get(place, ())) for place, entry in enumerate(entries)]


class History:
    def __init__(self, cache: PrefixCache, layout: Layout) -> None:
        self.rounds: list[list[Entry]] = []  # each request's messages, and then its reply
        self._cache = cache
        self._layout = layout
        self._system: list[Entry] = []

    def answer(self, request: Request, entries: Sequence[Entry], hidden: bool = False) -> Iterator[object]:
        """Yield `Text`, any `ToolCall`, and then `Finished`. With `hidden`, each word's token comes as `Spoken`."""
        cache, layout = self._cache, self._layout
        prompt = self._admit(request, _with_calls(entries, request))
        chunks = cache.rewind(prompt, request.settings.prompt_chunk, layout.stops, logits=True)
        cached_tokens = cache.length
        output = Output()
        for chunk in chunks:
            output = yield from cache.feed_chunk(chunk, logits=chunk is chunks[-1])
            yield Lap("prefill")
            if request.cut():
                break
        writer = Writer(cache, output, layout, request, limit=request.max_tokens or cache.capacity - len(prompt))
        yield from writer.write(hidden)
        self.rounds[-1].append(replace(layout.reply(writer.answer, request), calls=writer.calls))
        yield Drain()
        yield Finished(
            turn=request.turn,
            reason=writer.reason(),
            prompt_tokens=len(prompt),
            cached_tokens=cached_tokens,
            reply_tokens=len(writer.tokens),
            thought_tokens=writer.thought_tokens,
        )

    def count_positions(self, request: Request, embeddings: int) -> int:
        """What the request takes once every older round has left. It is refused if even that does not fit."""
        clips = sum(isinstance(part, Clip) for part in request.parts())
        stills = sum(isinstance(part, Still) for part in request.parts())
        prompt = self._layout.lay_out([*self._system, *_with_calls(text_entries(request), request)], request)
        count = len(prompt) + embeddings + clips * _CLIP_MARKUP + stills * _STILL_MARKUP
        self._require_room(count, request)
        return count

    def _admit(self, request: Request, entries: list[Entry]) -> list[Position]:
        """Add a round, drop the oldest ones until it fits, and return the prompt."""
        capacity = self._cache.capacity
        characters = sum(len(piece) for entry in entries for piece in entry.joined() if isinstance(piece, str))
        check_fit(characters // _LONGEST_TOKEN, capacity)
        if request.forget:
            self.rounds.clear()
        if entries[0].role == "system":
            self._system = [entries.pop(0)]
        self.rounds.append(entries)
        room = request.max_tokens or min(_ROOM_FOR_REPLY, capacity // 4)
        prompt = self._prompt(request)
        while len(prompt) + room > capacity and len(self.rounds) > 1:
            del self.rounds[0]
            shorter = self._prompt(request)
            self._cache.slide(prompt, shorter)
            prompt = shorter
        self._require_room(len(prompt), request)
        return prompt

    def _require_room(self, count: int, request: Request) -> None:
        capacity = self._cache.capacity
        if count + (request.max_tokens or 1) > capacity:
            reply = f"{request.max_tokens} for the reply" if request.max_tokens else "a reply"
            raise ContextError(
                f"the prompt's {count} tokens and {reply} exceed the context of {capacity}; ask less, or raise -c"
            )

    def _prompt(self, request: Request) -> list[Position]:
        return self._layout.lay_out([entry for each in (self._system, *self.rounds) for entry in each], request)
