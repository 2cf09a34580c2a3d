"""/v1/realtime under the model's second name, through the official package."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest
from helpers import REPLY, loud, quiet
from openai_client import call, france, of, sound, words
from serving import CHAT_REPLY, b64, picture

from omni_pipeline.server.openai.realtime.duplex import FullDuplex

STORY = "Tell me a very long story about a dragon."


def show(c):
    part = {"type": "input_image", "image_url": f"data:image/jpeg;base64,{b64(picture())}"}
    c.api.conversation.item.create(item={"type": "message", "role": "user", "content": [part]})
    return c.through("conversation.item.done")[-1].item


def test_the_model_speaks_when_it_chooses_and_sees_the_camera(server):
    seen = server.metric("omni_stage_seconds_total", stage="vpm", kind="compute")
    with call(server, model="any-duplex") as c:
        assert c.first.session.model.endswith("-duplex")
        old, _ = show(c), show(c)
        assert c.receive().item_id == old.id
        c.speak(loud(4), quiet(6))
        events = c.through("response.done")
    assert [event.type for event in events[:2]] == ["response.created", "response.output_item.added"]
    assert (words(events), events[-1].response.status) == (REPLY, "completed")
    assert len(sound(events)) > 3 * 24000
    assert server.metric("omni_stage_seconds_total", stage="vpm", kind="compute") > seen


@pytest.mark.parametrize("ticks", range(4))
def test_a_hang_up_just_as_sound_arrives_ends_the_feeding(ticks):
    """Otherwise the session never ends, and keeps its seat."""

    async def is_cancelled():
        duplex = FullDuplex(*[None] * 6)
        feeding = asyncio.create_task(duplex._feed(SimpleNamespace(closed=False, push=AsyncMock())))
        await asyncio.sleep(0.01)
        duplex.hear(quiet(0.1))
        for _ in range(ticks):
            await asyncio.sleep(0)
        feeding.cancel()
        await asyncio.wait([feeding], timeout=1)
        return feeding.cancelled()

    assert asyncio.run(is_cancelled())


@pytest.mark.slow
def test_a_response_that_is_asked_for_takes_its_turn_and_duplex_goes_on(server):
    with call(server) as c:
        assert c.update(model="any-duplex", output_modalities=["text"]).model.endswith("-duplex")
        c.speak(loud(1))
        assert words(c.respond()) == CHAT_REPLY
        c.speak(loud(4), quiet(1.2))
        c.through("response.output_text.delta")
        c.api.response.create()
        assert c.refusal().code == "conversation_already_has_active_response"
        c.api.response.cancel()
        response = c.through("response.done")[-1].response
    assert (response.status, response.output[0].content[0].text[:11]) == ("cancelled", "Hello there")


@pytest.mark.slow
def test_a_client_is_not_told_to_stop_playing_while_the_model_holds_the_floor(server):
    with call(server, model="any-duplex") as c:
        c.speak(loud(4), quiet(1.2))
        c.through("response.output_audio_transcript.delta")
        c.speak(france() / 100, quiet(5))  # speech to the detector, and too quiet to stop the seeded script
        events = c.through("response.done")
    assert (of("speech_started", events), events[-1].response.status) == ([], "completed")
    assert len(of("input_audio_buffer.committed", events)) == 1


@pytest.mark.slow
def test_lite_answers_a_muted_client_and_gives_way_to_a_real_one(lite_server):
    with call(lite_server, model="lite-duplex") as c:
        c.update(audio={"input": {"transcription": {"model": "whisper-1"}}})
        c.speak(quiet(0.5), france())
        events = c.through("response.done")
        assert "capital of France" in of("transcription.completed", events)[0].transcript
        assert ("Paris" in words(events), events[-1].response.status) == (True, "completed")
        assert [len(of(edge, events)) for edge in ("speech_started", "speech_stopped")] == [1, 1]

        story = lite_server.http.post("/v1/audio/speech", json={"input": STORY, "response_format": "pcm"}).content
        c.api.input_audio_buffer.append(audio=b64(story + bytes(48000)))
        c.through("response.output_audio_transcript.delta")
        c.speak(quiet(1.5), france(), np.zeros(16000, np.float32))
        events = c.through("response.done")
        assert (events[-1].response.status_details.reason, len(of("speech_started", events))) == ("turn_detected", 1)
        assert "Paris" in words(c.through("response.done"))


@pytest.mark.slow
def test_a_turn_that_is_committed_after_its_pause_is_still_answered(lite_server):
    with call(lite_server, model="lite-duplex") as c:
        c.update(output_modalities=["text"], audio={"input": {"turn_detection": None}})
        c.speak(quiet(0.5), france(), quiet(1))
        c.api.input_audio_buffer.commit()
        c.api.response.create()
        events = [c.receive()]
        while events[-1].type != "response.done":  # if the model is first, the client's response is refused
            events.append(c.receive())
    assert "Paris" in words(events)
