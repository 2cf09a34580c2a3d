"""The LLM's stage in a duplex conversation: a chat whose history keeps only what the listener heard."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from omni_pipeline.events import Floats, Text
from omni_pipeline.inputs import Opening, Request
from omni_pipeline.lite import intent
from omni_pipeline.lite.history import LiteHistory
from omni_pipeline.lite.items import Question
from omni_pipeline.lite.playback import Reply
from omni_pipeline.lite.script import Script
from omni_pipeline.llm.layout import Entry
from omni_pipeline.llm.window import require_context
from omni_pipeline.runtime.stage import Stage
from omni_pipeline.settings import Settings

ENGLISH_ONLY = "Sorry, I only understand English."
_MOST_TOKENS = 256  # in one reply: about a minute of speech
_FINISH_FROM = 200  # from here on, it stops at the end of a sentence
_LEAST_QUESTION = 32  # tokens
_PICTURE_POSITIONS = 80  # with its marks, at most
# A user who speaks again this soon after their turn was taken for ended had only paused.
_PAUSE_S, _PAUSE_AFTER_UNFINISHED_S = 1.0, 3.0
_ROUNDS_IN_VIEW = 4  # a picture further back than this is shown again
_CARRIED_CHARACTERS = 800  # of the history, to the model that sees: the listener waits while it reads them

# Of a user's turn. "go on" lets the reply that it cut continue, and "the rest" completes the question before.
Meaning = Literal["question", "the rest", "go on", "foreign", "nothing"]


@dataclass
class _Round:
    """The latest exchange. The history holds its question, and gets its answer once it is known what was heard."""

    question: str
    entry: Entry
    reply: Reply
    before: str = ""  # heard of the answer before `reply` took it up again

    @property
    def heard(self) -> str:
        return self.before + self.reply.heard


class QuestionStage(Stage):
    """Answers the spoken questions of a duplex conversation, and decides what a user's cutting in meant."""

    def __init__(self, history: LiteHistory, shared_cores: bool) -> None:
        self._history = history
        self._shared_cores = shared_cores
        self._last: _Round | None = None
        self._prompt_length = 0

    def prompt_positions(self) -> int:
        return self._prompt_length

    def process(self, item: Opening | Question) -> Iterator[object]:
        if isinstance(item, Question):
            yield from self._respond(item)
            return
        cache, layout = self._history.reader
        empty = layout.prompt([Entry("user", [])], _request(item.settings, Reply(turn=0)))
        self._prompt_length = len(empty)
        picture = _PICTURE_POSITIONS if item.settings.vision else 0
        require_context(cache.capacity, len(empty) + picture + _LEAST_QUESTION + _MOST_TOKENS)
        yield from cache.feed(empty, logits=False)  # the system prompt, ahead of the first question

    def _respond(self, question: Question) -> Iterator[object]:
        last = self._last
        meaning = _meaning(question, last)
        if meaning == "nothing":
            question.reply.made(0, final=True)
        elif meaning == "foreign":
            self._settle_last_round(question)
            script = Script(question.reply, question.settings, self._shared_cores)
            yield from script.add(ENGLISH_ONLY)
            yield from script.end()
        elif last and meaning == "go on":
            self._history.rounds.pop()
            yield from self._write(_Round(last.question, last.entry, question.reply, last.heard), question.settings)
        elif last and meaning == "the rest":
            self._history.rounds.pop()
            yield from self._ask(intent.joined(last.question, question.text), question)
        else:
            self._settle_last_round(question)
            yield from self._ask(question.text, question)

    def _ask(self, text: str, question: Question) -> Iterator[object]:
        return self._write(_Round(text, self._entry(text, question), question.reply), question.settings)

    def _settle_last_round(self, question: Question) -> None:
        """Keep what was heard of the last answer. If nothing was, its question leaves too."""
        last, self._last = self._last, None
        if last is None:
            return
        if last.heard:
            request = _request(question.settings, question.reply)
            self._history.rounds[-1].append(self._history.reader.layout.reply(last.heard, request))
        else:
            self._history.rounds.pop()

    def _entry(self, text: str, question: Question) -> Entry:
        """The question with any new picture. One that is too long for the context keeps its end."""
        history = self._history
        pictures = []
        if question.picture is not None and not self._in_view(question.picture):
            pictures.append([question.picture])
            if not history.sees:
                history.open_eyes()
                while _characters(history.rounds) > _CARRIED_CHARACTERS:
                    del history.rounds[0]
        cache, layout = history.reader
        request = _request(question.settings, question.reply)
        while (
            text and len(layout.prompt([Entry("user", [*pictures, [text]])], request)) > cache.capacity - _MOST_TOKENS
        ):
            text = text[len(text) // 8 + 1 :]
        return Entry("user", [*pictures, [text]])

    def _in_view(self, picture: Floats) -> bool:
        return any(entries[0].items[0][0] is picture for entries in self._history.rounds[-_ROUNDS_IN_VIEW:])

    def _write(self, current: _Round, settings: Settings) -> Iterator[object]:
        """Write the answer, or the rest of it after what has been heard."""
        self._last = current
        history = self._history
        history.lead = current.before
        written = len(history.reader.layout.markup(current.before))
        request = _request(settings, current.reply, max(_MOST_TOKENS - written, 1))
        # Which word was cut is known only to about a word, so the one before is repeated, as people do.
        last_word = re.search(r"\S*\w$", current.before)
        script = Script(current.reply, settings, self._shared_cores, again=last_word[0] if last_word else "")
        previous = current.before
        for result in history.answer(request, [current.entry]):
            if not isinstance(result, Text):
                yield result
            elif result.final or _long_enough(written, previous, result.text):
                break
            else:
                written += 1
                previous = result.text
                yield from script.add(result.text)
        yield from script.end()


def _request(settings: Settings, reply: Reply, max_tokens: int = _MOST_TOKENS) -> Request:
    settings = settings.changed({"sampling.length_penalty": 1.0})  # the default is meant for MiniCPM-o's turns
    return Request(messages=(), turn=reply.turn, settings=settings, cut=lambda: reply.cut_off, max_tokens=max_tokens)


def _meaning(question: Question, last: _Round | None) -> Meaning:
    text, cut_in = question.text, question.cut_in
    was_asked = last is not None and last.heard.rstrip().endswith("?")  # then "yes" is an answer
    if last and cut_in and cut_in.reply is last.reply:
        if intent.is_hush(text):
            return "nothing"
        if intent.is_hum(text) or (intent.is_backchannel(text) and not was_asked):
            return "go on"
        if question.english and _only_paused(last, cut_in.after_s):
            return "the rest"
        if intent.is_mumble(text, question.confidence):
            return "go on"
    if not intent.has_words(text) or (intent.is_hum(text) and not was_asked):
        return "nothing"
    return "question" if question.english else "foreign"


def _only_paused(last: _Round, after_s: float) -> bool:
    """Whether the user who cut in is going on with the same question."""
    if not last.heard:
        return True
    return not last.before and after_s < (_PAUSE_AFTER_UNFINISHED_S if intent.trails_off(last.question) else _PAUSE_S)


def _long_enough(tokens: int, previous: str, following: str) -> bool:
    return tokens >= _FINISH_FROM and previous.endswith((".", "!", "?")) and following[:1].isspace()


def _characters(rounds: list[list[Entry]]) -> int:
    return sum(
        len(piece) for entries in rounds for entry in entries for piece in entry.joined() if isinstance(piece, str)
    )
