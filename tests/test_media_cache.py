"""A chat's pictures and clips are encoded once, and a duplex frame every time."""

from contextlib import ExitStack

import numpy as np
import pytest
from helpers import converse, loud, only

from omni_pipeline import Finished, Frame, Message, Options, Settings, open_engine
from omni_pipeline.llm.embedding_cache import EmbeddingCache, content_key
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.minicpm.hearing import Hearing
from omni_pipeline.minicpm.sight import Sight


def picture(seed, side=28):
    return np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)


@pytest.fixture(scope="module")
def engine(tiny):
    with open_engine(Settings(model=tiny, device="cpu", speech=False, context=1024, conversations=3)) as engine:
        yield engine


@pytest.fixture
def encoded(monkeypatch):
    """A word for each tile and each clip that is encoded."""
    work = []
    encode, clip = Sight.encode, Hearing.clip
    monkeypatch.setattr(Sight, "encode", lambda self, tile: work.append("tile") or encode(self, tile))
    monkeypatch.setattr(Hearing, "clip", lambda self, samples: work.append("clip") or clip(self, samples))
    return work


def ask(engine, *contents, **settings):
    """Each content in a chat of its own, all at once."""
    with ExitStack() as stack:
        chats = [stack.enter_context(engine.chat(options=Options(settings=settings))) for _ in contents]
        for chat, content in zip(chats, contents, strict=True):
            chat.ask([Message("user", content)], max_tokens=1)
            chat.end()
        assert all(only(Finished, chat.events()) for chat in chats)


def test_a_videos_questions_share_its_pictures_even_when_asked_at_once(engine, encoded):
    video = [Frame(np.empty(0, np.float32), (picture(seed),)) for seed in range(3)]
    ask(engine, [*video, "Who?"], [*video, "Where?"], [*video, "Why?"])
    assert encoded == ["tile"] * 3


def test_a_history_that_is_sent_again_gives_the_same_prompt_with_no_encoding(engine, encoded, monkeypatch):
    prompts = []
    rewind = PrefixCache.rewind
    monkeypatch.setattr(PrefixCache, "rewind", lambda *a, **k: prompts.append(np.hstack(a[1])) or rewind(*a, **k))
    for _ in range(2):
        ask(engine, [picture(10), loud(1.5)])
    assert sorted(encoded) == ["clip", "tile"]
    np.testing.assert_array_equal(*prompts)

    other_picture, other_sound = picture(10), loud(1.5)
    other_picture[-1, -1, -1] ^= 1
    other_sound[-1] = 0
    ask(engine, [other_picture, other_sound])
    assert sorted(encoded) == ["clip", "clip", "tile", "tile"]


def test_other_slices_of_a_picture_are_not_taken_for_the_first(engine, encoded):
    for slices in (1, 2, 2):
        ask(engine, [picture(20, 500)], max_slices=slices)
    assert len(encoded) == 1 + 3


def test_a_duplex_frame_is_encoded_however_often_it_comes(engine, encoded):
    ask(engine, [picture(30)])
    converse(engine, *[Frame(loud(1), (picture(30),))] * 2)
    assert encoded == ["tile"] * 3


def test_with_no_room_nothing_is_kept(tiny, encoded):
    with open_engine(Settings(model=tiny, device="cpu", speech=False, media_cache_mb=0)) as engine:
        encoded.clear()
        ask(engine, [picture(0)] * 2)
    assert encoded == ["tile"] * 2


def test_the_least_recently_used_leave_and_nobody_can_change_an_entry():
    cache, rows = EmbeddingCache(10_000), np.ones(1000, np.float32)
    cache.put("a", rows)
    cache.put("b", rows)
    cache.get("a")
    cache.put("c", rows)
    cache.put("too large", np.ones(3000, np.float32))
    rows[:] = 0
    assert [cache.get(key) is not None for key in ("a", "b", "c", "too large")] == [True, False, True, False]
    assert cache.get("a").all() and not cache.get("a").flags.writeable
    assert content_key(np.zeros((2, 8, 3), np.uint8)) != content_key(np.zeros((8, 2, 3), np.uint8))
