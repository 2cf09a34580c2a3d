"""/v1/realtime, through the official package."""

import json
import os
import re
import subprocess
import sys
from itertools import groupby

import pytest
from helpers import ROOT, loud, quiet, transcribe
from openai_client import call, france, of, sound, words
from serving import CHAT_REPLY, b64, picture

from omni_pipeline.server.openai.realtime.items import Content, Item

MANUAL = {"input": {"turn_detection": None}}
STORY = "Tell me a very long story about a dragon."


def test_a_committed_turn_gets_the_protocols_events(server):
    with call(server) as c:
        assert c.first.session.audio.input.turn_detection.type == "server_vad"
        assert c.update(audio=MANUAL).audio.input.turn_detection is None
        c.speak(loud(1))
        c.api.input_audio_buffer.commit()
        events = c.respond()
    kinds = [kind for kind, _ in groupby("deltas" if e.type.endswith(".delta") else e.type for e in events)]
    assert kinds == [
        *("input_audio_buffer.committed", "conversation.item.added", "conversation.item.done"),
        *("response.created", "response.output_item.added", "conversation.item.added", "response.content_part.added"),
        *("deltas", "response.output_audio.done", "response.output_audio_transcript.done"),
        *("response.content_part.done", "response.output_item.done", "conversation.item.done", "response.done"),
    ]
    response = events[-1].response
    assert (response.status, response.usage.output_tokens) == ("completed", 6)
    assert words(events) == response.output[0].content[0].transcript == CHAT_REPLY
    assert len(sound(events)) == 41280
    assert of("conversation.item.added", events)[1].previous_item_id == events[0].item_id


def test_text_pictures_instructions_and_the_token_limit(server):
    def tokens():
        response = c.respond()[-1].response
        c.api.conversation.item.delete(item_id=response.output[0].id)
        return response.usage.input_tokens

    with call(server) as c:
        c.update(output_modalities=["text"])
        c.type("Hello")
        plain = tokens()
        assert tokens() == plain
        assert c.update(instructions="Be brief.").output_modalities == ["text"]
        instructed = tokens()
        part = {"type": "input_image", "image_url": f"data:image/jpeg;base64,{b64(picture())}"}
        c.api.conversation.item.create(item={"type": "message", "role": "user", "content": [part]})
        assert plain < instructed <= tokens() - 64
        events = c.respond(max_output_tokens=2)
    assert (words(events), of("output_audio.delta", events)) == ("That was", [])
    assert (events[-1].response.status, events[-1].response.status_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )


def test_the_model_forgets_what_was_not_heard(server):
    def next_prompt(heard_ms):
        with call(server) as c:
            c.type("Hello")
            reply = c.respond()[-1].response.output[0]
            c.api.conversation.item.truncate(item_id=reply.id, content_index=0, audio_end_ms=9000)
            assert "has 1720 ms" in c.refusal().message
            c.api.conversation.item.truncate(item_id=reply.id, content_index=0, audio_end_ms=heard_ms)
            assert c.receive().audio_end_ms == heard_ms
            c.type("Go on")
            return c.respond(output_modalities=["text"])[-1].response.usage.input_tokens

    assert next_prompt(1720) - next_prompt(700) == len(" my entire reply!")  # the tiny vocabulary reads bytes


@pytest.mark.parametrize(
    ("text", "status", "ms", "kept"),
    [
        ("One two three four", "completed", 500, "One two"),
        ("One two three four", "completed", 1000, "One two three four"),
        ("One two three four", "completed", 0, ""),
        ("今天天气很好", "completed", 500, "今天天"),
        ("One two " * 50, "incomplete", 1000, "One two One two"),
    ],
)
def test_truncating_keeps_whole_words(text, status, ms, kept):
    item = Item("assistant", [Content("output_audio", text)], status=status, samples=24000)
    item.truncate(ms)
    assert item.message().content == ([kept] if kept else [])


def test_old_items_leave_a_full_context(server):
    with call(server) as c:
        c.update(output_modalities=["text"], max_output_tokens=4000)
        old, new = c.type("x " * 200), c.type("Hello")
        events = c.respond()
        assert ([e.item_id for e in of("item.deleted", events)], words(events)) == ([old.id], CHAT_REPLY)
        c.type("x " * 200)
        c.api.response.create()
        assert c.refusal().code == "context_length_exceeded"
        assert c.through("response.done")[-1].response.status == "failed"
        c.api.conversation.item.delete(item_id=new.id)
        assert c.receive().item_id == new.id


def test_a_bad_event_is_refused_and_the_session_goes_on(server):
    url = {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": f"{server.url}/"}]}
    bad = {
        "is not supported": {"type": "output_audio_buffer.clear"},
        "buffer is empty": {"type": "input_audio_buffer.commit"},
        "16-bit": {"type": "input_audio_buffer.append", "audio": "AAAA"},
        "nothing to answer": {"type": "response.create"},
        "no such response": {"type": "response.cancel"},
        "no item x": {"type": "conversation.item.delete", "item_id": "x"},
        "data: URL": {"type": "conversation.item.create", "item": url},
        "tools": {"type": "session.update", "session": {"tools": [{"type": "function"}]}},
        "audio/pcm": {"type": "session.update", "session": {"audio": {"input": {"format": {"type": "audio/pcmu"}}}}},
    }
    with call(server) as c:
        c.update(audio=MANUAL)
        c.speak(loud(0.5))
        c.api.input_audio_buffer.clear()
        for cause, event in bad.items():
            c.api.send(event | {"event_id": cause})
            error = c.refusal()
            assert (cause in error.message, error.event_id) == (True, cause), error
        c.api.send_raw("not JSON")
        assert "JSON" in c.refusal().message
        c.type("Hello")
        assert words(c.respond()) == CHAT_REPLY


@pytest.mark.slow
def test_lite_finds_the_turn_and_answers_aloud(lite_server):
    with call(lite_server) as c:
        c.update(audio={"input": {"transcription": {"model": "whisper-1"}}})
        c.speak(quiet(2), france(), quiet(1))
        events = c.through("response.done")
    started, stopped, committed = events[:3]
    assert started.item_id == stopped.item_id == committed.item_id
    assert 1500 < started.audio_start_ms < stopped.audio_end_ms - 1000
    assert "capital of France" in of("transcription.completed", events)[0].transcript
    assert "Paris" in words(events)
    assert "Paris" in transcribe(sound(events), 24000)


@pytest.mark.slow
def test_lite_stops_when_cancelled_or_talked_over(lite_server):
    with call(lite_server) as c:
        c.update(instructions="You tell long stories.")
        c.type(STORY)
        c.api.response.create()
        c.through("response.output_audio.delta")
        c.api.response.create()
        assert "in progress" in c.refusal().message
        c.api.response.cancel()
        response = c.through("response.done")[-1].response
        assert (response.status, response.status_details.reason) == ("cancelled", "client_cancelled")
        c.api.conversation.item.delete(item_id=response.output[0].id)
        assert c.receive().type == "conversation.item.deleted"

        c.api.response.create()
        story = c.through("response.output_audio.delta")[-1].item_id
        c.speak(france(), quiet(1))
        c.through("input_audio_buffer.speech_started")
        events = c.through("response.done")
        assert events[-1].response.status_details.reason == "turn_detected"
        assert of("output_audio.delta", events) == []
        assert "Paris" in words(c.through("response.done"))
        c.api.conversation.item.truncate(item_id=story, content_index=0, audio_end_ms=0)
        c.through("conversation.item.truncated")
        c.api.conversation.item.retrieve(item_id=story)
        assert json.loads(c.api.recv_bytes())["item"]["content"] == [{"type": "output_audio", "transcript": ""}]


@pytest.mark.slow
def test_the_example_in_the_docs(lite_server):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/openai.md").read_text(), re.DOTALL)
    code = example.replace("http://127.0.0.1:8080", lite_server.url)
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"no_proxy": "*"}, capture_output=True, text=True
    )
    assert re.search("Paris.*Rome", done.stdout, re.DOTALL), done.stderr
