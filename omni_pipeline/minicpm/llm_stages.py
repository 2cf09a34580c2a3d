"""MiniCPM-o's LLM as a module, with a stage for duplex and one for turn-based chat."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from omni_pipeline.events import Floats, Text
from omni_pipeline.inputs import Opening, Request, Step
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.llm.history import History
from omni_pipeline.llm.module import LanguageModule
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.llm.sampling import random_stream
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.llm.writer import Spoken
from omni_pipeline.minicpm.bundle import TOKENIZER_CONFIG, Bundle
from omni_pipeline.minicpm.dialogue import Dialogue, Words
from omni_pipeline.minicpm.input_stages import Sounds
from omni_pipeline.minicpm.interfaces import Backend
from omni_pipeline.minicpm.prompts import ChatLayout
from omni_pipeline.minicpm.reader import Reader
from omni_pipeline.minicpm.samplers import TokenSampler
from omni_pipeline.minicpm.sight import Seen
from omni_pipeline.minicpm.speaker import CHAT_WORDS
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Stage


class LlmModule(LanguageModule):
    def __init__(self, backend: Backend, bundle: Bundle, placement: Placement) -> None:
        self._vocabulary = Vocabulary(bundle.llm)
        self._unspeakable = self._vocabulary.unspeakable(bundle.folder / TOKENIZER_CONFIG)
        decoder, self._tokenizer = backend.llm(bundle.llm, placement)
        super().__init__(decoder)

    def warm_up(self) -> None:
        unit = self._vocabulary["<unit>"]
        self.decoder.step([Feed(0, [unit], hidden=True)])
        self.decoder.step([Feed(0, [unit] * 3)])

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        cache = self.caches[seat]
        if not opening.duplex:
            layout = ChatLayout(self._tokenizer, self._vocabulary, opening, self._unspeakable)
            return ChatStage(cache, layout, partial(Reader, cache, self._tokenizer, self._vocabulary))
        rng = random_stream(opening.settings.seed, "llm")
        sampler = TokenSampler(opening.settings.sampling, self._vocabulary, self._unspeakable, rng)
        return DuplexStage(Dialogue(cache, self._tokenizer, self._vocabulary, sampler))


class DuplexStage(Stage):
    def __init__(self, dialogue: Dialogue) -> None:
        self._dialogue = dialogue

    def process(self, sounds: Sounds, pictures: Sequence[Seen] = ()) -> Iterator[object]:
        source = sounds.source
        if isinstance(source, Opening):
            yield from self._dialogue.open(source, *sounds.embeddings)
        elif isinstance(source, Step):
            for result in self._dialogue.unit(source, sounds.embeddings[0], [seen.tiles for seen in pictures]):
                if source.settings.speech or not isinstance(result, Words):
                    yield result

    def count_positions(self, item: Step, before: int) -> int:
        return self._dialogue.count_positions(item, before)

    def prompt_positions(self) -> int:
        return self._dialogue.prompt_length

    def reply_open(self) -> bool:
        return self._dialogue.turn_open


class ChatStage(Stage):
    def __init__(self, cache: PrefixCache, layout: ChatLayout, new_reader: Callable[[Floats | None], Reader]) -> None:
        self._layout = layout
        self._new_reader = new_reader
        self._history = History(cache, layout)

    def count_positions(self, item: Request, before: int) -> int:
        return self._history.count_positions(item, before)

    def process(self, sounds: Sounds, pictures: Sequence[Seen] = ()) -> Iterator[object]:
        if not isinstance(sounds.source, Request):
            self._layout.reference = next(iter(sounds.embeddings), None)
            return
        request = sounds.source
        if request.reading:
            yield from self._new_reader(self._layout.reference).read(request, request.reading)
            return
        entries = list(self._layout.entries(request, sounds.embeddings, pictures))
        yield from _in_conditions(self._history.answer(request, entries, hidden=request.settings.speech), request)


def _in_conditions(results: Iterator[object], request: Request) -> Iterator[object]:
    """Gather the spoken tokens into `Words`. A full set waits for the next token, since the last must say so."""
    held: list[Spoken] = []

    def words(last: bool) -> Words:
        tokens, hidden = zip(*held, strict=True)
        return Words(tokens, hidden, request.turn, request.settings, ends_unit=True, ends_turn=last, in_chat=True)

    for result in results:
        if isinstance(result, Spoken):
            if len(held) == CHAT_WORDS:
                yield words(last=False)
                held.clear()
            held.append(result)
            continue
        yield result
        if held and isinstance(result, Text) and result.final:
            yield words(last=True)
