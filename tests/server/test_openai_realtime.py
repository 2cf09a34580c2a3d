"""/v1/realtime, through the official package."""

import base64
import io
import json
import os
import re
import subprocess
import sys
from itertools import groupby

import jsonschema
import numpy as np
import pytest
import soundfile
import soxr
from helpers import ROOT, loud, quiet, transcribe
from openai.types import realtime
from openai_client import WEATHER, call, france, of, sound, words
from serving import CHAT_REPLY, Server, b64, picture, until
from websockets.sync.client import connect

from omni_pipeline.server.openai.realtime.items import Content, Item
from omni_pipeline.server.openai.realtime.prompt import as_messages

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
    assert item.text == kept


def test_old_items_leave_a_full_context(server):
    with call(server) as c:
        c.update(output_modalities=["text"], max_output_tokens=4000)
        old, new = c.type("x " * 1600), c.type("Hello")
        events = c.respond()
        assert ([e.item_id for e in of("item.deleted", events)], words(events)) == ([old.id], CHAT_REPLY)
        c.type("x " * 2100)
        response = c.respond()[-1].response
        assert (response.status, response.status_details.error.code) == ("failed", "context_length_exceeded")
        c.api.conversation.item.delete(item_id=new.id)
        assert c.receive().item_id == new.id


def test_a_bad_event_gets_openais_error_and_the_session_goes_on(server):
    def create(**item):
        return {"type": "conversation.item.create", "item": item}

    url = [{"type": "input_image", "image_url": f"{server.url}/"}]
    cut = {"type": "conversation.item.truncate", "content_index": 0, "audio_end_ms": 0}
    bad = [
        ({"type": "output_audio_buffer.clear"}, "invalid_value", "type"),
        ({}, "invalid_event", None),
        ({"type": "input_audio_buffer.commit"}, "input_audio_buffer_commit_empty", None),
        ({"type": "input_audio_buffer.append", "audio": "AAAA"}, "invalid_value", "audio"),
        ({"type": "input_audio_buffer.append"}, "missing_required_parameter", "audio"),
        ({"type": "conversation.item.delete", "item_id": "x"}, "item_delete_invalid_item_id", None),
        ({"type": "conversation.item.retrieve", "item_id": "x"}, "item_retrieve_invalid_item_id", None),
        (cut | {"item_id": "x"}, "item_truncate_invalid_item_id", None),
        (cut | {"item_id": "mine"}, "unsupported_content_type", None),
        (create(type="message", role="user", content=[], id="mine"), "item_create_duplicate_item_id", None),
        (create(type="message", role="user", content=url), "invalid_value", "item.content[0].image_url"),
        (create(type="message", content=[]), "missing_required_parameter", "item.role"),
        (
            create(type="message", role="user", content=[{"type": "input_text"}]),
            *("missing_required_parameter", "item.content[0].text"),
        ),
        (create(type="function_call_output", call_id="x"), "missing_required_parameter", "item.output"),
        (create(type="function_call_output", call_id="x", output=""), "invalid_tool_call_id", "item.call_id"),
        ({"type": "session.update"}, "missing_required_parameter", "session"),
        (
            {"type": "response.create", "response": {"max_output_tokens": 0}},
            *("integer_below_min_value", "response.max_output_tokens"),
        ),
        ({"type": "response.create", "response": {"tool_choice": "required"}}, "invalid_value", "tool_choice"),
        ({"type": "response.create", "response": {"audio": "on"}}, "invalid_type", "response.audio"),
        ({"type": "response.create", "response": {"instruction": "x"}}, "unknown_parameter", "response.instruction"),
        ({"type": "response.cancel"}, "response_cancel_not_active", None),
    ]
    with call(server) as c:
        c.update(audio=MANUAL)
        c.speak(loud(0.5))
        c.api.input_audio_buffer.clear()
        c.speak(loud(0.05))
        c.api.send_raw(json.dumps(create(type="message", role="user", content=[], id="mine")))
        for number, (event, code, param) in enumerate(bad):
            c.api.send_raw(json.dumps(event | {"event_id": str(number)}))
            error = c.refusal()
            assert (error.code, error.param, error.event_id) == (code, param, str(number)), error
        assert error.message.startswith("Cancellation failed")
        c.api.send_raw("not JSON")
        assert c.refusal().code == "invalid_json"
        c.type("Hello")
        assert words(c.respond()) == CHAT_REPLY


def test_a_field_that_cannot_be_used_costs_no_other(server):
    tools = [{"type": "mcp", "server_label": "x"}, {"type": "function", **WEATHER}]
    audio = {"input": {"turn_detection": {"type": "server_vad", "threshold": 2}, "noise_reduction": {}}}
    session = {"instructions": "Be brief.", "tools": tools, "audio": audio, "tracing": "auto"}
    with call(server) as c:
        c.api.session.update(session=session)
        params = [c.refusal().param, c.refusal().param]
        shown = c.receive().session
    assert params == ["session.audio.input.turn_detection.threshold", "session.tools[0].type"]
    assert (shown.instructions, [tool.name for tool in shown.tools]) == ("Be brief.", ["get_weather"])
    assert shown.audio.input.turn_detection.threshold == 0.5


def test_a_misspelt_field_is_named_and_every_field_of_the_package_passes(server):
    def nulls(*kinds):
        return {name: None for kind in kinds for name in kind.model_fields}

    heard, said = nulls(realtime.RealtimeAudioConfigInput), nulls(realtime.RealtimeAudioConfigOutput)
    session = nulls(realtime.RealtimeSessionCreateRequest, realtime.RealtimeResponseCreateParams)
    session |= {"audio": {"input": heard, "output": said}, "input_audio_noise_reduction": {}, "next_years_field": 1}
    with call(server) as c:
        c.update(**session)
        c.api.session.update(session={"instructions": "Be brief.", "audio": {"input": {"turn_detecton": None}}})
        error = c.refusal()
        assert (error.code, error.param) == ("unknown_parameter", "session.audio.input.turn_detecton")
        assert c.receive().session.instructions == "Be brief."


def test_the_assistant_greets_first_and_its_items_can_be_sent_back(server):
    with call(server) as c:
        events = c.respond(instructions="Welcome the caller in one sentence.")
    assert (words(events), len(sound(events))) == (CHAT_REPLY, 41280)
    with call(server) as c:
        c.update(output_modalities=["text"])
        plain = c.respond(conversation="none")[-1].response.usage.input_tokens
        c.api.conversation.item.create(item=events[-1].response.output[0].to_dict())
        assert c.through("conversation.item.done")[-1].item.content[0].transcript == CHAT_REPLY
        assert c.respond()[-1].response.usage.input_tokens > plain + len(CHAT_REPLY)


def test_a_response_outside_the_conversation_waits_and_adds_nothing(server):
    with call(server) as c:
        asked = c.type("Hello")
        c.api.response.create()
        aside = {"conversation": "none", "output_modalities": ["text"], "metadata": {"for": "log"}}
        c.api.response.create(response=aside | {"input": [{"type": "item_reference", "id": asked.id}]})
        first, second = c.through("response.done"), c.through("response.done")
    assert (first[-1].response.metadata, second[-1].response.metadata) == (None, {"for": "log"})
    assert (first[-1].response.conversation_id[:5], second[-1].response.conversation_id) == ("conv_", None)
    assert (words(second), of("conversation.item.added", second)) == (CHAT_REPLY, [])


def test_a_call_is_not_spoken_and_its_result_is_answered(server):
    with call(server) as c:
        c.update(tools=[{"type": "function", **WEATHER}])
        c.type("Hello")
        events = c.respond(tool_choice={"type": "function", "name": "get_weather"})
        assert [event.type for event in events] == [
            *("response.created", "response.output_item.added", "conversation.item.added"),
            *("response.function_call_arguments.delta", "response.function_call_arguments.done"),
            *("response.output_item.done", "conversation.item.done", "response.done"),
        ]
        (made,) = events[-1].response.output
        assert (made.name, made.arguments, made.call_id) == ("get_weather", events[3].delta, events[4].call_id)
        jsonschema.validate(json.loads(made.arguments), WEATHER["parameters"])
        c.api.conversation.item.create(item={"type": "function_call_output", "call_id": made.call_id, "output": "4"})
        assert words(c.respond()) == CHAT_REPLY


def test_the_model_always_gets_a_user_to_answer_and_each_result_after_its_call():
    def said(role, text, **more):
        return Item(role, [Content("text", text)], **more)

    items = [
        said("assistant", "Welcome"),
        said("user", "Rain?"),
        *(said("assistant", name, type="function_call", call_id=name, name="f") for name in "ab"),
        said("user", "Well?"),
        *(said("user", name.upper(), type="function_call_output", call_id=name) for name in "ba"),
        said("assistant", "No"),
    ]
    messages = as_messages(items, "Be brief.", cue="Say goodbye.")
    assert (
        " ".join(each.role for each in messages) == "system user assistant user assistant tool tool user assistant user"
    )
    assert [each.content for each in (*messages[5:7], messages[-1])] == ["A", "B", "Say goodbye."]
    assert [as_messages([], "Be brief.", cue)[-1].content for cue in ("Greet.", None)] == ["Greet.", "Hello."]


@pytest.mark.parametrize(("name", "subtype"), [("g711_ulaw", "ULAW"), ("g711_alaw", "ALAW")])
def test_a_telephone_is_heard_and_answered_in_g711(server, name, subtype):
    raw = {"format": "RAW", "subtype": subtype, "samplerate": 8000}
    line = io.BytesIO()
    soundfile.write(line, soxr.resample(france(), 16000, 8000), **raw)
    with call(server) as c:
        wide = sound(c.respond())
        c.speak(france())
        end_ms = c.through("input_audio_buffer.speech_stopped")[-1].audio_end_ms
    with call(server) as c:
        session = c.update(input_audio_format=name, output_audio_format=name)
        assert session.audio.input.format.type == session.audio.output.format.type == f"audio/pcm{name[5]}"
        narrow = b"".join(base64.b64decode(event.delta) for event in of("output_audio.delta", c.respond()))
        c.api.input_audio_buffer.append(audio=b64(line.getvalue()))
        stopped = c.through("input_audio_buffer.speech_stopped")[-1]
    assert stopped.audio_end_ms == pytest.approx(end_ms, abs=100)
    heard, expected = soundfile.read(io.BytesIO(narrow), channels=1, **raw)[0], soxr.resample(wide, 24000, 8000)
    assert np.linalg.norm(heard - expected) < 0.1 * np.linalg.norm(expected)


def test_a_client_of_the_beta_gets_its_events(server):
    url = server.url.replace("http", "ws") + "/v1/realtime"
    with connect(url, proxy=None, additional_headers={"OpenAI-Beta": "realtime=v1"}) as socket:
        socket.send(json.dumps({"type": "session.update", "session": {"output_audio_format": "g711_ulaw"}}))
        socket.send(json.dumps({"type": "response.create", "response": {"modalities": ["text", "audio"]}}))
        events = {}
        while "response.done" not in events:
            event = json.loads(socket.recv(60))
            events[event["type"]] = event
    assert {"conversation.item.created", "response.audio.delta", "response.audio_transcript.done"} <= events.keys()
    assert events["session.updated"]["session"]["output_audio_format"] == "g711_ulaw"
    assert events["response.done"]["response"]["output"][0]["content"] == [{"type": "audio", "transcript": CHAT_REPLY}]


@pytest.mark.slow
def test_the_clients_rules_decide_what_a_turn_is(server):
    def turns(**rules):
        with call(server) as c:
            c.update(turn_detection={"type": "server_vad", "create_response": False, **rules})
            c.speak(quiet(1), france()[:48000], quiet(0.6), france(), quiet(1))
            c.api.input_audio_buffer.clear()
            events = c.through("input_audio_buffer.cleared")
        return [event.audio_start_ms for event in of("speech_started", events)]

    usual, patient = turns(), turns(silence_duration_ms=2800, prefix_padding_ms=800)
    assert (len(usual), len(patient), turns(threshold=1)) == (2, 1, [])
    assert usual[0] - patient[0] == 800 - 320


def test_a_silent_caller_is_spoken_to_again(server):
    with call(server) as c:
        c.update(turn_detection={"type": "server_vad", "idle_timeout_ms": 1000})
        c.respond()
        c.speak(quiet(3.2))
        events = c.through("response.done")
    assert events[0].type == "input_audio_buffer.timeout_triggered"
    assert (events[0].audio_end_ms, words(events)) == (pytest.approx(1720 + 1000, abs=400), CHAT_REPLY)


@pytest.mark.slow
def test_events_are_read_while_a_response_is_stuck(tiny, tmp_path):
    faulty = [__file__.replace("test_openai_realtime", "faulty")]
    with Server(tmp_path, "-m", tiny, program=faulty) as server, call(server) as c:
        c.update(turn_detection={"type": "server_vad", "interrupt_response": False})
        (tmp_path / "vocoder.hold").touch()
        c.api.response.create()
        until((tmp_path / "vocoder.held").exists)
        c.speak(france(), quiet(1))
        c.through("input_audio_buffer.committed")
        c.api.response.cancel()
        assert c.through("response.done")[-1].response.status_details.reason == "client_cancelled"
        (tmp_path / "vocoder.hold").unlink()
        assert words(c.through("response.done")) == CHAT_REPLY


@pytest.mark.slow
@pytest.mark.parametrize("which", ["server", "lite_server"], ids=["minicpm", "lite"])
def test_the_user_gets_a_transcript_at_the_commit_with_no_response(request, which, lite_models):
    with call(request.getfixturevalue(which)) as c:
        c.update(audio={"input": {"turn_detection": None, "transcription": {"model": "whisper-1"}}})
        c.speak(france())
        c.api.input_audio_buffer.commit()
        events = c.through("conversation.item.input_audio_transcription.completed")
    assert (events[-1].item_id, events[-1].transcript) == (events[0].item_id, "What is the capital of France?")
    assert of("response.created", events) == []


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
        assert c.refusal().code == "conversation_already_has_active_response"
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
