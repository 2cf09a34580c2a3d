"""The modules and stages that turn pictures and sound into embeddings for the LLM."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL.Image import Image

from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.inputs import Clip, Opening, Request, Step, Still
from omni_pipeline.llm.embedding_cache import EmbeddingCache, content_key
from omni_pipeline.llm.history import check_fit
from omni_pipeline.llm.sampling import finite
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.hearing import EMBEDDING_SAMPLES, Hearing
from omni_pipeline.minicpm.interfaces import Backend, close_network
from omni_pipeline.minicpm.sight import Seen, Sight
from omni_pipeline.runtime.batch import Computing, alone
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Lap, Module, Stage


@dataclass(frozen=True)
class Sounds:
    """An input, with the embeddings of each of its clips. An opening's clip is its reference voice."""

    source: Opening | Step | Request
    embeddings: Sequence[Floats]


class VpmModule(Module):
    def __init__(
        self, backend: Backend, bundle: Bundle, placement: Placement, cache: EmbeddingCache | None = None
    ) -> None:
        self._cache = cache or EmbeddingCache()
        self._encoder = backend.vision(bundle, placement)
        self.sight = Sight(bundle["vision"], self._encoder)

    def warm_up(self) -> None:
        # A full-size picture takes seconds on a CPU, and a small one touches the same weights.
        (tile,) = self.sight.tiles(np.zeros((1, 1, 3), np.uint8), 1)
        self.sight.encode(tile.crop((0, 0, 4 * self.sight.patch, 4 * self.sight.patch)))

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return VpmStage(self.sight, self._cache)

    def close(self) -> None:
        close_network(self._encoder)


class VpmStage(Stage):
    def __init__(self, sight: Sight, cache: EmbeddingCache) -> None:
        self._sight = sight
        self._cache = cache

    def process(self, item: Opening | Step | Request) -> Iterator[object]:
        seen = []
        for still in self._stills(item):
            # A duplex frame is always encoded: its time must be that of live video, even where a test input repeats.
            encoded = self._encode_once(still) if isinstance(item, Request) else self._encode(still)
            tiles = []
            for embeddings in encoded:
                tiles.append(embeddings)
                yield Lap("tile")
            columns, _ = self._sight.grid(still.picture, still.max_slices)
            seen.append(Seen(tiles, columns))
        yield seen

    def count_positions(self, item: Step | Request, before: int) -> int:
        tiles = sum(self._sight.count_tiles(still.picture, still.max_slices) for still in self._stills(item))
        return before + tiles * (self._sight.queries + 2)  # each stands between two marks

    def _encode(self, still: Still) -> Iterator[Floats]:
        return map(self._encode_tile, self._sight.tiles(still.picture, still.max_slices))

    def _encode_once(self, still: Still) -> Iterator[Floats]:
        """Each tile is looked up in its turn, since another chat may be at work on the same picture."""
        picture_key = content_key(still.picture), self._sight.grid(still.picture, still.max_slices)
        tiles: list[Image] = []
        for index in range(self._sight.count_tiles(still.picture, still.max_slices)):
            embeddings = self._cache.get((picture_key, index))
            if embeddings is None:
                tiles = tiles or self._sight.tiles(still.picture, still.max_slices)
                embeddings = self._encode_tile(tiles[index])
                self._cache.put((picture_key, index), embeddings)
            yield embeddings

    def _encode_tile(self, tile: Image) -> Floats:
        return finite(self._sight.encode(tile), "the VPM's output")

    def _stills(self, item: Opening | Step | Request) -> list[Still]:
        if isinstance(item, Opening):
            return []
        if isinstance(item, Step):
            return [Still(picture, item.max_slices or item.settings.max_slices) for picture in item.pictures]
        stills = [part for part in item.parts() if isinstance(part, Still)]
        check_fit(len(stills) * self._sight.queries, item.settings.context)
        return stills


class ApmModule(Module):
    def __init__(
        self, backend: Backend, bundle: Bundle, placement: Placement, cache: EmbeddingCache | None = None
    ) -> None:
        self._cache = cache or EmbeddingCache()
        self._file = bundle["audio"]
        self._encoder = backend.audio(bundle, placement)
        self._references: dict[bytes, Floats] = {}

    def hearing(self, seat: int) -> Hearing:
        return Hearing(self._file, self._encoder, seat)

    def warm_up(self) -> None:
        hearing = self.hearing(0)
        for _ in range(2):  # the first chunk has a shape of its own
            alone(hearing.second(np.zeros(INPUT_RATE, np.float32)))
        alone(hearing.clip(np.zeros(INPUT_RATE // 5, np.float32)))  # a reference voice and a chat take this path

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return ApmStage(self.hearing(seat), self._references, self._cache)

    def close(self) -> None:
        close_network(self._encoder)


class ApmStage(Stage):
    def __init__(self, hearing: Hearing, references: dict[bytes, Floats], cache: EmbeddingCache) -> None:
        """`references` has the last reference voice's embeddings, by its samples: most conversations share it."""
        self._hearing = hearing
        self._references = references
        self._cache = cache

    def process(self, item: Opening | Step | Request) -> Iterator[object]:
        if isinstance(item, Step):
            _, embeddings = yield from self._hearing.second(item.sound)
            yield Sounds(item, [finite(embeddings, "the APM's output")])
        elif isinstance(item, Request):
            yield from self._request(item)
        elif item.reference is None:
            yield Sounds(item, [])
        else:
            embeddings = yield from self._reference(item.reference)
            yield Sounds(item, [embeddings])

    def count_positions(self, item: Step | Request, before: int) -> int:
        if isinstance(item, Step):
            return before + INPUT_RATE // EMBEDDING_SAMPLES
        return before + sum(len(part.samples) for part in item.parts() if isinstance(part, Clip)) // EMBEDDING_SAMPLES

    def _reference(self, samples: Floats) -> Computing[Floats]:
        key = samples.astype(np.float32).tobytes()
        if key not in self._references:
            embeddings = yield from self._clip(samples)
            self._references.clear()
            self._references[key] = embeddings
        return self._references[key]

    def _request(self, request: Request) -> Iterator[object]:
        samples = sum(len(part.samples) for part in request.parts() if isinstance(part, Clip))
        check_fit(samples // EMBEDDING_SAMPLES, request.settings.context)
        embeddings = []
        for _, parts in request.messages:
            clips = [part for part in parts if isinstance(part, Clip)]
            track = yield from self._track([clip.samples for clip in clips if clip.in_video])
            for clip in clips:
                if clip.in_video:
                    embeddings.append(track.pop(0))
                else:
                    embeddings.append((yield from self._clip(clip.samples)))
                yield Lap("clip")
        yield Sounds(request, embeddings)

    def _track(self, seconds: list[Floats]) -> Computing[list[Floats]]:
        """A video's sound is encoded whole, and then shared out among its seconds."""
        if not seconds:
            return []
        whole = np.concatenate(seconds)
        embeddings = yield from self._clip(np.pad(whole, (0, -len(whole) % EMBEDDING_SAMPLES)))
        ends = np.cumsum([len(second) for second in seconds])
        return np.split(embeddings, ends[:-1] // EMBEDDING_SAMPLES)

    def _clip(self, samples: Floats) -> Computing[Floats]:
        samples = samples.astype(np.float32)
        key = content_key(samples)
        if (kept := self._cache.get(key)) is not None:
            return kept
        _, embeddings = yield from self._hearing.clip(samples)
        self._cache.put(key, finite(embeddings, "the APM's output"))
        return embeddings
