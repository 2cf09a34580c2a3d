"""The LLM's side of a chat: the messages so far, and which of them still fit the context."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from omni_pipeline.errors import ContextError
from omni_pipeline.events import Finished, Text
from omni_pipeline.inputs import Request
from omni_pipeline.llm.layout import Entry, Layout
from omni_pipeline.llm.prefix import Position, PrefixCache
from omni_pipeline.llm.writer import Spoken, Writer
from omni_pipeline.runtime.stage import Drain, Lap

_LONGEST_TOKEN = 256  # characters. Text that cannot fit even so is refused without being tokenized
_ROOM_FOR_REPLY = 512  # what old rounds make way for when no max_tokens is given


def check_fit(least: int, context: int) -> None:
    """Refuse, before the work of encoding it, what needs `least` positions or more. Context 0 is not known yet."""
    if context and least >= context:
        raise ContextError(f"the request takes {least} tokens or more, and the context holds {context}; raise -c")


class History:
    def __init__(self, cache: PrefixCache, layout: Layout) -> None:
        self._cache, self._layout = cache, layout
        self._system: list[Entry] = []
        self._rounds: list[list[Entry]] = []  # each request's messages and its reply

    def answer(
        self, request: Request, entries: Sequence[Entry], hidden: bool = False
    ) -> Iterator[Lap | Text | Spoken | Drain | Finished]:
        """With `hidden`, each token of the answer also comes as `Spoken`."""
        cache, layout = self._cache, self._layout
        prompt = self._admit(request, list(entries))
        for _ in cache.load(prompt, request.settings.prompt_chunk, layout.stops, logits=True):
            yield Lap("prefill")
            if request.cut():
                break
        writer = Writer(cache, layout, request, request.max_tokens or cache.capacity - len(prompt))
        yield from writer.write(hidden)
        self._rounds[-1].append(layout.reply(writer.answer, request))
        yield Drain()
        yield Finished(
            turn=request.turn,
            reason="interrupted" if request.cut() else "stop" if writer.stopped else "length",
            prompt_tokens=len(prompt),
            cached_tokens=cache.reused,
            reply_tokens=len(writer.tokens),
            thought_tokens=writer.thought_tokens,
        )

    def _admit(self, request: Request, entries: list[Entry]) -> list[Position]:
        """Add a round, drop the oldest ones until it fits, and return the prompt."""
        capacity = self._cache.capacity
        characters = sum(len(piece) for entry in entries for piece in entry.joined() if isinstance(piece, str))
        check_fit(characters // _LONGEST_TOKEN, capacity)
        if entries[0].role == "system":
            self._system = [entries.pop(0)]
        self._rounds.append(entries)
        room = request.max_tokens or min(_ROOM_FOR_REPLY, capacity // 4)
        while True:
            prompt = self._layout.prompt([entry for each in (self._system, *self._rounds) for entry in each], request)
            if len(prompt) + room <= capacity or len(self._rounds) == 1:
                break
            del self._rounds[0]
        if len(prompt) + (request.max_tokens or 1) > capacity:
            reply = f"{request.max_tokens} for the reply" if request.max_tokens else "a reply"
            raise ContextError(
                f"the prompt's {len(prompt)} tokens and {reply} exceed the context of {capacity}; ask less, or raise -c"
            )
        return prompt
