"""`lite`'s sight: when a conversation looks at its picture, and the stages that encode pictures."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from omni_pipeline.events import INPUT_RATE, Floats, Picture
from omni_pipeline.inputs import Opening, Part, Request, Step, Still
from omni_pipeline.lite.items import Look, Pause, Seen, Utterance
from omni_pipeline.lite.models import Models
from omni_pipeline.lite.vlm_layout import PICTURE_MARKS
from omni_pipeline.llm.embedding_cache import EmbeddingCache, content_key
from omni_pipeline.llm.history import check_fit
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Lap, Module, Stage

_LOOK_EVERY = INPUT_RATE  # samples, at a picture that keeps changing while the user talks
_THUMBNAIL = (64, 64)  # a cell averages out a camera's noise, and is still smaller than a word that can be read
_NOISE = 12  # of 255, in any one cell
_NEW_SCENE = 20  # of 255, over all cells: such a change cannot wait
_VIDEO_PICTURES = 8  # of one message's video


def _thumbnail(picture: Picture) -> NDArray[np.int16]:
    return np.asarray(Image.fromarray(picture).resize(_THUMBNAIL, Image.Resampling.BOX), np.int16)


def _differ(one: NDArray[np.int16], other: NDArray[np.int16] | None) -> bool:
    return other is None or bool(np.abs(one - other).max() > _NOISE)


class Gaze:
    """Chooses which pictures of a duplex conversation to encode. The input is its clock, so pace changes nothing."""

    def __init__(self) -> None:
        self._fresh: Picture | None = None  # the latest picture, until it has been looked at or found unchanged
        self._fresh_age = 0  # samples since it came
        self._looked_at: NDArray[np.int16] | None = None
        self._look: Look | None = None  # the latest within the user's present turn
        self._wait = 0  # samples until it may look again

    def add(self, step: Step, *, began: bool, speaking: bool, ended: bool) -> Look | None:
        """It looks while the user speaks, so that the work is done by the time that their turn has `ended`."""
        self._fresh_age += len(step.sound)
        if step.pictures:
            self._fresh = step.pictures[-1]
            self._fresh_age = 0
        self._wait = 0 if began else self._wait - len(step.sound)
        look = None
        if self._fresh is not None and (speaking or (ended and self._looked_at is None)):
            look = self._look_if_changed(self._fresh)
        if ended:
            self._look = None  # the question needs it, whatever comes next
        return look

    def _look_if_changed(self, picture: Picture) -> Look | None:
        thumbnail = _thumbnail(picture)
        if self._wait > 0 and self._looked_at is not None and np.abs(thumbnail - self._looked_at).mean() < _NEW_SCENE:
            return None
        self._fresh = None
        if not _differ(thumbnail, self._looked_at):
            return None
        self._looked_at = thumbnail
        self._wait = _LOOK_EVERY - self._fresh_age  # so that a camera's next picture is looked at as it comes
        if self._look:
            self._look.superseded = True
        self._look = Look(picture)
        return self._look


class TowerModule(Module):
    def __init__(self, models: Models, cache: EmbeddingCache, placement: Placement) -> None:
        from omni_pipeline.backends.builtin.layers import bind
        from omni_pipeline.lite.tower import Tower

        self.tower = Tower(models, bind(placement))
        self._cache = cache

    def warm_up(self) -> None:
        blocks = self.tower.encode(np.zeros((8, 8, 3), np.uint8))
        next(blocks)
        next(blocks)  # one block has run, and the others have its shapes

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return LookStage(self) if opening.duplex else StillStage(self)

    def recall(self, picture: Picture) -> Generator[Lap, None, Floats]:
        """Encode a picture, unless that has been done lately."""
        key = content_key(picture)
        embeddings = self._cache.get(key)
        if embeddings is None:
            embeddings = yield from self.tower.encode(picture)
            self._cache.put(key, embeddings)
        return embeddings


class LookStage(Stage):
    """Encodes what a duplex conversation looks at, and attaches the latest of it to each utterance."""

    def __init__(self, module: TowerModule) -> None:
        self._tower = module.tower
        self._seen: Floats | None = None

    def process(self, item: Opening | Look | Pause | Utterance) -> Iterator[object]:
        if isinstance(item, Look):
            yield from self._encode(item)
        elif isinstance(item, Utterance):
            yield replace(item, picture=self._seen)
        else:
            yield item

    def _encode(self, look: Look) -> Iterator[Lap]:
        blocks = self._tower.encode(look.picture)
        try:
            while not look.superseded:
                yield next(blocks)
        except StopIteration as end:
            self._seen = end.value


class StillStage(Stage):
    """Encodes the pictures of a turn-based chat."""

    def __init__(self, module: TowerModule) -> None:
        self._module = module
        self._positions = module.tower.positions + PICTURE_MARKS

    def count_positions(self, item: Request, before: int) -> int:
        stills = sum(isinstance(part, Still) for _, parts in item.messages for part in _thinned(parts))
        return before + stills * self._positions

    def process(self, item: Opening | Request) -> Iterator[object]:
        if isinstance(item, Request):
            check_fit(self.count_positions(item, 0), item.settings.context)
            messages = []
            for role, parts in item.messages:
                seen = yield from self._see(_thinned(parts), item)
                messages.append((role, seen))
            item = replace(item, messages=tuple(messages))
        yield item

    def _see(self, parts: list[Part], request: Request) -> Generator[Lap, None, tuple[Part, ...]]:
        seen: list[Part] = []
        for part in parts:
            if not isinstance(part, Still):
                seen.append(part)
            elif not request.cut():
                embeddings = yield from self._module.recall(part.picture)
                seen.append(Seen(part.picture, part.max_slices, part.in_video, embeddings=embeddings))
        return tuple(seen)


def _thinned(parts: tuple[Part, ...]) -> list[Part]:
    """A message, with a few of its video's pictures: evenly spread over those that differ from the one before."""
    video = [(index, part) for index, part in enumerate(parts) if isinstance(part, Still) and part.in_video]
    changes = []
    last = None
    for index, still in video:
        thumbnail = _thumbnail(still.picture)
        if _differ(thumbnail, last):
            changes.append(index)
            last = thumbnail
    spread = np.linspace(0, len(changes) - 1, min(len(changes), _VIDEO_PICTURES)).round()
    left_out = {index for index, _ in video} - {changes[int(place)] for place in spread}
    return [part for index, part in enumerate(parts) if index not in left_out]
