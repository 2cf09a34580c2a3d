"""`lite`'s LLM as a module. A duplex conversation is a chat whose history keeps only what the listener heard."""

from __future__ import annotations

import re
from collections.abc import Iterator

from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.events import Finished, Text
from omni_pipeline.inputs import Opening, Request
from omni_pipeline.lite.input_stages import Question
from omni_pipeline.lite.llm_file import loadable_llm
from omni_pipeline.lite.models import Models
from omni_pipeline.lite.phrases import Phrases
from omni_pipeline.lite.playback import Reply
from omni_pipeline.lite.speech_stages import Phrase
from omni_pipeline.llm.history import History
from omni_pipeline.llm.layout import ChatMl, Entry, plain_instruction, text_entries
from omni_pipeline.llm.module import LanguageModule
from omni_pipeline.llm.prefix import PrefixCache, RollingCache
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.llm.window import require_context
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Drain, Stage
from omni_pipeline.settings import Settings

SYSTEM_PROMPT = "You are a helpful voice assistant. Answer in plain spoken English. Keep facts to one sentence."
_MOST_TOKENS = 256  # in one duplex reply: about a minute of speech
_FINISH_FROM = 200  # from here on, it stops at the end of a sentence
_LEAST_QUESTION = 32  # tokens


class SmolLmModule(LanguageModule):
    def __init__(self, backend: BuiltinBackend, models: Models, placement: Placement) -> None:
        file = loadable_llm(models)
        self._vocabulary = Vocabulary(file)
        decoder, self._tokenizer = backend.llm(file, placement)
        super().__init__(decoder)

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        layout = ChatMl(self._tokenizer, self._vocabulary, plain_instruction(opening, SYSTEM_PROMPT))
        if not opening.duplex:
            return RequestStage(self.caches[seat], layout)
        self.caches[seat].clear()  # the rolling cache keeps its own account of the seat
        return QuestionStage(RollingCache(self.decoder, seat), layout)


class RequestStage(Stage):
    """Answers the requests of a turn-based chat."""

    def __init__(self, cache: PrefixCache, layout: ChatMl) -> None:
        self._history = History(cache, layout)

    def count_positions(self, item: Request, before: int) -> int:
        return self._history.count_positions(item, before)

    def process(self, request: Opening | Request) -> Iterator[object]:
        if isinstance(request, Opening):
            return
        script = _Script(Reply(request.turn, request.cut), request.settings)
        if request.reading:
            results = _as_reply(request.reading.text, request)
        else:
            results = self._history.answer(request, text_entries(request))
        for result in results:
            yield result
            if isinstance(result, Text):
                yield from script.add(result.text)
                if result.final and script.begun:
                    yield from script.end()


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


class QuestionStage(Stage):
    """Answers the spoken questions of a duplex conversation."""

    def __init__(self, cache: RollingCache, layout: ChatMl) -> None:
        self._cache = cache
        self._layout = layout
        self._history = History(cache, layout)
        self._last: tuple[str, Reply] | None = None  # a question and its reply

    def process(self, item: Opening | Question) -> Iterator[object]:
        if isinstance(item, Question):
            yield from self._answer(item)
            return
        request = _request(item.settings, Reply(turn=0))
        empty = self._layout.prompt([Entry("user", [])], request)
        require_context(self._cache.capacity, len(empty) + _LEAST_QUESTION + _MOST_TOKENS)
        yield from self._cache.feed(empty, logits=False)  # the system prompt, ahead of the first question

    def _answer(self, question: Question) -> Iterator[object]:
        request = _request(question.settings, question.reply)
        text = self._settle_last_round(request) + question.text
        while len(self._layout.prompt([Entry("user", [[text]])], request)) + _MOST_TOKENS > self._cache.capacity:
            text = text[len(text) // 8 + 1 :]
        self._last = text, question.reply
        script = _Script(question.reply, question.settings)
        pieces: list[str] = []
        for result in self._history.answer(request, [Entry("user", [[text]])]):
            if not isinstance(result, Text):
                yield result
            elif result.final or _long_enough(pieces, result.text):
                break
            else:
                pieces.append(result.text)
                yield from script.add(result.text)
        yield from script.end()

    def _settle_last_round(self, request: Request) -> str:
        """Keep what was heard of the last reply. If nothing was, the user had only paused: return their words."""
        if self._last is None:
            return ""
        asked, reply = self._last
        if not reply.heard:
            self._history.rounds.pop()
            return f"{asked} "
        self._history.rounds[-1].append(self._layout.reply(reply.heard, request))
        return ""


def _request(settings: Settings, reply: Reply) -> Request:
    settings = settings.changed({"sampling.length_penalty": 1.0})  # the default is meant for MiniCPM-o's turns
    return Request(messages=(), turn=reply.turn, settings=settings, cut=lambda: reply.cut_off, max_tokens=_MOST_TOKENS)


def _long_enough(pieces: list[str], following: str) -> bool:
    return len(pieces) >= _FINISH_FROM and pieces[-1].endswith((".", "!", "?")) and following[:1].isspace()


class _Script:
    """Hands one reply's text on for speech, a phrase at a time."""

    def __init__(self, reply: Reply, settings: Settings) -> None:
        self._reply = reply
        self._settings = settings
        self._phrases = Phrases()

    @property
    def begun(self) -> bool:
        return bool(self._phrases.count or self._phrases.rest.strip())

    def add(self, text: str) -> Iterator[Phrase | Drain]:
        if phrase := self._phrases.add(text):
            yield from self._say(phrase, self._phrases.count - 1, final=False)
            yield Drain()  # the listener needs this phrase before the next, so it gets the CPUs to itself

    def end(self) -> Iterator[Phrase]:
        return self._say(self._phrases.rest, self._phrases.count, final=True)

    def _say(self, text: str, index: int, final: bool) -> Iterator[Phrase]:
        if not self._settings.speech:
            self._reply.plan(text, 0)
            self._reply.made(0, final)
        elif not self._reply.cut_off:
            yield Phrase(self._reply, self._settings.seed, index, final, text)
