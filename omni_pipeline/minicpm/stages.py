"""MiniCPM-o's stages from the input to the LLM, and the messages between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from omni_pipeline.events import INPUT_RATE, Floats, Text
from omni_pipeline.inputs import Clip, Opening, Request, Step, Still
from omni_pipeline.llm.history import History, check_fit
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.llm.sampling import finite, random_stream
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.llm.writer import Spoken
from omni_pipeline.minicpm.bundle import TOKENIZER_CONFIG
from omni_pipeline.minicpm.dialogue import Dialogue, Words
from omni_pipeline.minicpm.hearing import EMBEDDING_SAMPLES, Hearing
from omni_pipeline.minicpm.prompts import ChatLayout
from omni_pipeline.minicpm.samplers import TokenSampler
from omni_pipeline.minicpm.sight import Seen, Sight
from omni_pipeline.minicpm.speaker import CHAT_WORDS
from omni_pipeline.minicpm.speech_stages import FlowStage, TtsStage, VocoderStage
from omni_pipeline.minicpm.stage import ModelStage
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Lap

__all__ = ["ApmStage", "FlowStage", "LlmStage", "ModelStage", "TtsStage", "VocoderStage", "VpmStage"]


@dataclass(frozen=True)
class Sounds:
    """An input, with the embeddings of each of its clips."""

    source: Step | Request
    embeddings: Sequence[Floats]


class VpmStage(ModelStage):
    def open(self, placement: Placement) -> None:
        self.sight = Sight(self._bundle["vision"], self._own(self._backend.vision(self._bundle, placement)))

    def warm_up(self) -> None:
        # A full-size picture takes seconds on a CPU, and a small one touches the same weights.
        (tile,) = self.sight.tiles(np.zeros((1, 1, 3), np.uint8), 1)
        self.sight.encode(tile.crop((0, 0, 4 * self.sight.patch, 4 * self.sight.patch)))

    def process(self, item: Opening | Step | Request) -> Iterator[object]:
        sight, stills, seen = self.sight, [], []
        if isinstance(item, Step):
            stills = [Still(picture, item.max_slices or item.settings.max_slices) for picture in item.pictures]
        elif isinstance(item, Request):
            stills = [part for part in item.parts() if isinstance(part, Still)]
            check_fit(len(stills) * sight.queries, item.settings.context)
        for still in stills:
            tiles = []
            for tile in sight.tiles(still.picture, still.max_slices):
                tiles.append(finite(sight.encode(tile), "the VPM's output"))
                yield Lap("tile")
            seen.append(Seen(tiles, sight.grid(still.picture, still.max_slices)[0]))
        yield seen


class ApmStage(ModelStage):
    _reference: tuple[Floats, Floats] | None = None  # the last one, and its embeddings

    def open(self, placement: Placement) -> None:
        self.hearing = Hearing(self._bundle["audio"], self._own(self._backend.audio(self._bundle, placement)))

    def warm_up(self) -> None:
        for _ in range(2):  # the first chunk has a shape of its own
            self.hearing.second(np.zeros(INPUT_RATE, np.float32))

    def reset(self) -> None:
        self.hearing.reset()

    def process(self, item: Opening | Step | Request) -> Iterator[object]:
        if isinstance(item, Step):
            yield Sounds(item, [finite(self.hearing.second(item.sound)[1], "the APM's output")])
        elif isinstance(item, Request):
            yield from self._request(item)
        elif item.reference is None:
            yield item
        else:
            if self._reference is None or not np.array_equal(self._reference[0], item.reference):
                self._reference = item.reference.copy(), self._clip(item.reference)
            yield replace(item, reference=self._reference[1])

    def _request(self, request: Request) -> Iterator[Lap | Sounds]:
        samples = sum(len(part.samples) for part in request.parts() if isinstance(part, Clip))
        check_fit(samples // EMBEDDING_SAMPLES, request.settings.context)
        embeddings = []
        for _, parts in request.messages:
            clips = [part for part in parts if isinstance(part, Clip)]
            track = iter(self._track([clip.samples for clip in clips if clip.in_video]))
            for clip in clips:
                embeddings.append(next(track) if clip.in_video else self._clip(clip.samples))
                yield Lap("clip")
        yield Sounds(request, embeddings)

    def _track(self, seconds: list[Floats]) -> list[Floats]:
        """A video's sound is encoded whole, and then shared out among its seconds."""
        if not seconds:
            return []
        whole, ends = np.concatenate(seconds), np.cumsum([len(second) for second in seconds])
        return np.split(self._clip(np.pad(whole, (0, -len(whole) % EMBEDDING_SAMPLES))), ends[:-1] // EMBEDDING_SAMPLES)

    def _clip(self, samples: Floats) -> Floats:
        return finite(self.hearing.clip(samples.astype(np.float32))[1], "the APM's output")


class LlmStage(ModelStage):
    def open(self, placement: Placement) -> None:
        self._vocabulary = Vocabulary(self._bundle.llm)
        self._unspeakable = self._vocabulary.unspeakable(self._bundle.folder / TOKENIZER_CONFIG)
        self.model = self._own(self._backend.llm(self._bundle, placement))

    def warm_up(self) -> None:
        rows = self.model.embed([self._vocabulary["<unit>"]] * 4)
        self.model.feed(rows[:1], hidden=True)
        self.model.feed(rows[1:])
        self._cache = PrefixCache(self.model)

    def reset(self) -> None:
        self._dialogue: Dialogue | None = None

    def reply_open(self) -> bool:
        return self._dialogue is not None and self._dialogue.turn_open

    def process(self, item: Opening | Sounds, pictures: Sequence[Seen] = ()) -> Iterator[object]:
        with self._cache.cleared_on_failure():
            if isinstance(item, Opening):
                self._begin(item)
                if self._settings.speech:
                    yield item
            elif isinstance(item.source, Request):
                yield from self._reply(item.source, item.embeddings, pictures)
            elif self._dialogue:
                for result in self._dialogue.unit(item.source, item.embeddings[0], [seen.tiles for seen in pictures]):
                    if item.source.settings.speech or not isinstance(result, Words):
                        yield result

    def interrupt(self) -> None:
        if self._dialogue:
            self._dialogue.interrupt()

    def _begin(self, opening: Opening) -> None:
        if opening.duplex:
            rng = random_stream(opening.settings.seed, "llm")
            sampler = TokenSampler(opening.settings.sampling, self._vocabulary, self._unspeakable, rng)
            self._dialogue = Dialogue(self._cache, self._vocabulary, sampler, opening)
        else:
            self._layout = ChatLayout(self.model, self._vocabulary, opening, self._unspeakable)
            self._history = History(self._cache, self._layout)

    def _reply(self, request: Request, sounds: Sequence[Floats], pictures: Sequence[Seen]) -> Iterator[object]:
        """A full condition waits for the next token, since the last one must be marked as such."""
        entries, settings = list(self._layout.entries(request, sounds, pictures)), request.settings
        held: list[Spoken] = []
        for result in self._history.answer(request, entries, hidden=settings.speech):
            last = isinstance(result, Text) and result.final
            if not isinstance(result, Spoken):
                yield result
            if held and (last or (isinstance(result, Spoken) and len(held) == CHAT_WORDS)):
                tokens, hidden = zip(*held, strict=True)
                yield Words(tokens, hidden, request.turn, settings, ends_unit=True, ends_turn=last, in_chat=True)
                held = []
            if isinstance(result, Spoken):
                held.append(result)
