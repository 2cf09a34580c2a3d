"""`lite`'s language models as a module, and its stage in a turn-based chat."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.events import Finished, Text
from omni_pipeline.inputs import Opening, Part, Request, Still
from omni_pipeline.lite.answering import ENGLISH_ONLY, QuestionStage
from omni_pipeline.lite.history import LiteHistory, Reader
from omni_pipeline.lite.items import ForeignRequest, Seen
from omni_pipeline.lite.llm_file import loadable_llm
from omni_pipeline.lite.models import Models
from omni_pipeline.lite.playback import Reply
from omni_pipeline.lite.script import Script
from omni_pipeline.lite.tool_choice import with_call_decided
from omni_pipeline.lite.tool_results import SmolLayout
from omni_pipeline.lite.vlm_layout import VlmLayout
from omni_pipeline.llm.layout import Entry, plain_instruction
from omni_pipeline.llm.module import LanguageModule
from omni_pipeline.llm.prefix import RollingCache
from omni_pipeline.llm.tokenizer import Piece
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Drain, Module, Stage
from omni_pipeline.weights.gguf_file import GgufFile

SYSTEM_PROMPT = "You are a helpful voice assistant. Answer in plain spoken English. Keep facts to one sentence."


class SmolModel(LanguageModule):
    """One of the two language models."""

    def __init__(
        self, backend: BuiltinBackend, file: GgufFile, placement: Placement, layout: type[SmolLayout | VlmLayout]
    ) -> None:
        self._vocabulary = Vocabulary(file)
        self._layout = layout
        decoder, self._tokenizer = backend.llm(file, placement)
        super().__init__(decoder)

    def reader(self, opening: Opening, seat: int, default_prompt: str) -> Reader:
        layout = self._layout(self._tokenizer, self._vocabulary, plain_instruction(opening, default_prompt))
        if not opening.duplex:
            return Reader(self.caches[seat], layout)
        self.caches[seat].clear()  # the rolling cache keeps its own account of the seat
        return Reader(RollingCache(self.decoder, seat), layout)


class SmolLmModule(Module):
    """SmolLM2 is the better talker, so it answers until a conversation shows a picture. SmolVLM then takes over."""

    def __init__(self, backend: BuiltinBackend, models: Models, shared_cores: bool, placement: Placement) -> None:
        # Both are converted before either loads, so that the first start needs no more memory than the others.
        text_file = loadable_llm(models)
        seeing_file = loadable_llm(models, "vlm") if "vlm" in models else None
        self._shared_cores = shared_cores
        self._text = SmolModel(backend, text_file, placement, SmolLayout)
        self._seeing = SmolModel(backend, seeing_file, placement, VlmLayout) if seeing_file else None

    def warm_up(self) -> None:
        self._text.warm_up()
        if self._seeing:
            self._seeing.warm_up()

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        seeing = self._seeing.reader(opening, seat, default_prompt="") if self._seeing else None
        history = LiteHistory(self._text.reader(opening, seat, SYSTEM_PROMPT), seeing)
        if opening.duplex:
            return QuestionStage(history, self._shared_cores)
        return RequestStage(history, self._shared_cores)

    def close(self) -> None:
        self._text.close()
        if self._seeing:
            self._seeing.close()


class RequestStage(Stage):
    """Answers the requests of a turn-based chat."""

    def __init__(self, history: LiteHistory, shared_cores: bool) -> None:
        self._history = history
        self._shared_cores = shared_cores

    def count_positions(self, item: Request, before: int) -> int:
        """The pictures that will be shown are in `before`, with their marks."""
        messages = tuple(
            (role, tuple(part for part in parts if not isinstance(part, Still))) for role, parts in item.messages
        )
        return self._history.count_positions(replace(item, messages=messages), before)

    def process(self, request: Opening | Request) -> Iterator[object]:
        if isinstance(request, Opening):
            return
        script = Script(Reply(request.turn, request.cut), request.settings, self._shared_cores)
        for result in self._reply(request):
            yield result
            if isinstance(result, Text):
                yield from script.add(result.text)
                if result.final and script.has_text:
                    yield from script.end()

    def _reply(self, request: Request) -> Iterator[object]:
        if request.reading:
            return _as_reply(request.reading.text, request)
        if isinstance(request, ForeignRequest):
            return _as_reply(ENGLISH_ONLY, request)
        if any(isinstance(part, Seen) for part in request.parts()):
            self._history.open_eyes()
        return self._history.answer(
            with_call_decided(request), [Entry(role, _items(parts)) for role, parts in request.messages]
        )


def _items(parts: tuple[Part, ...]) -> list[list[Piece]]:
    """A message's pictures and then its text, the order in which SmolVLM was trained."""
    pictures: list[list[Piece]] = [[part.embeddings] for part in parts if isinstance(part, Seen)]
    return pictures + [[part] for part in parts if isinstance(part, str)]


def _as_reply(text: str, request: Request) -> Iterator[object]:
    """A text to read aloud, word by word. The LLM has no part in it."""
    turn = request.turn
    for word in re.finditer(r"\s*\S+", text):
        if request.cut():
            break
        yield Text(text=word[0], turn=turn)
    yield Text(text="", turn=turn, final=True)
    yield Drain()
    yield Finished(
        turn=turn,
        reason="interrupted" if request.cut() else "stop",
        prompt_tokens=0,
        cached_tokens=0,
        reply_tokens=0,
        thought_tokens=0,
    )
