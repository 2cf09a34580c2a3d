"""/v1/models and /v1/chat/completions, through the official package."""

import base64
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Literal, get_args

import av
import jsonschema
import numpy as np
import openai
import pytest
import soundfile
from helpers import loud, transcribe
from hypothesis import given
from hypothesis import strategies as st
from openai.types import ReasoningEffort
from openai.types.chat import ChatCompletion
from openai_client import WEATHER, call, client_of, france, pcm
from pydantic import BaseModel
from serving import CHAT_REPLY, Server, b64, picture, until

from omni_pipeline.errors import OmniError, StageError
from omni_pipeline.llm.template import ChatTemplate
from omni_pipeline.server.errors import error_response
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.openai.completions import StopFilter
from omni_pipeline.server.openai.messages import read_messages
from omni_pipeline.server.openai.request import Completion
from omni_pipeline.server.wire import parse

HELLO = [{"role": "user", "content": "Hello"}]
SPOKEN = {"modalities": ["text", "audio"]}


def ask(server, messages=HELLO, **request):
    with client_of(server) as client:
        reply = client.chat.completions.create(model="any", messages=messages, **request)
        return list(reply) if request.get("stream") else ChatCompletion.model_validate(reply.to_dict())


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def clip(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, 16000, format="WAV")
    return {"type": "input_audio", "input_audio": {"data": b64(file.getvalue()), "format": "wav"}}


def image(url=None):
    return {"type": "image_url", "image_url": {"url": url or f"data:image/jpeg;base64,{b64(picture())}"}}


def deltas(chunks):
    return [chunk.choices[0].delta for chunk in chunks if chunk.choices]


def test_the_model_is_listed(server, tiny):
    with client_of(server) as client:
        assert [model.id for model in client.models.list()] == [tiny.stem, f"{tiny.stem}-duplex"]
        assert client.models.retrieve(tiny.stem).id == ask(server).model
        with pytest.raises(openai.NotFoundError, match=tiny.stem) as refusal:
            client.models.retrieve("gpt-4o")
        assert refusal.value.code == "model_not_found"


def test_text_usage_and_max_tokens(server):
    whole = ask(server)
    choice, usage = whole.choices[0], whole.usage
    assert (choice.message.content, choice.message.audio, choice.finish_reason) == (CHAT_REPLY, None, "stop")
    assert (usage.completion_tokens, usage.total_tokens) == (6, usage.prompt_tokens + 6)
    for name in ("max_tokens", "max_completion_tokens"):
        cut = ask(server, **{name: 2})
        assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("That was", "length")
        assert cut.usage.completion_tokens == 2
        assert cut.usage.prompt_tokens_details.cached_tokens == 12  # the message, which is a whole chunk


def test_a_stream_says_the_same(server):
    chunks = ask(server, stream=True, stream_options={"include_usage": True})
    assert [delta.content for delta in deltas(chunks)] == ["", "That", " was", " my", " entire", " reply", "!", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-3:-1]] == [None, "stop"]
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], ask(server).usage.total_tokens)
    assert all(chunk.choices for chunk in ask(server, stream=True))


def test_pictures_and_sound_reach_the_prompt(server):
    text = {"type": "text", "text": "What?"}
    plain, one, two, seen = (
        ask(server, user(text, *more)).usage.prompt_tokens for more in ([], [clip(loud(1))], [clip(loud(2))], [image()])
    )
    assert (two - one, one - plain >= 10, seen - plain >= 64) == (10, True, True)


def test_speech_is_the_same_whole_and_streamed(server):
    message = ask(server, **SPOKEN, audio={"voice": "alloy", "format": "pcm16"}).choices[0].message
    with client_of(server) as client:
        request = {"model": "any", "messages": HELLO, "audio": {"voice": "alloy", "format": "pcm16"}, **SPOKEN}
        pieces = [
            delta.audio for delta in deltas(client.chat.completions.create(**request, stream=True)) if delta.audio
        ]
    assert message.audio.transcript == "".join(piece.transcript or "" for piece in pieces) == CHAT_REPLY
    assert np.abs(pcm(message.audio.data)).max() > 0
    assert np.array_equal(pcm(message.audio.data), np.concatenate([pcm(piece.data or "") for piece in pieces]))
    assert ask(server, [*HELLO, message.to_dict(), *HELLO]).choices[0].message.content == CHAT_REPLY


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "opus", "aac"])
def test_speech_comes_as_a_file(server, kind):
    audio = ask(server, **SPOKEN, audio={"voice": "alloy", "format": kind}).choices[0].message.audio
    with av.open(io.BytesIO(base64.b64decode(audio.data))) as file:
        assert file.format.name == {"opus": "ogg"}.get(kind, kind)
        assert sum(frame.samples / frame.rate for frame in file.decode(audio=0)) == pytest.approx(1.72, abs=0.1)


def test_thoughts_come_apart_within_their_budget(server):
    plain = ask(server, reasoning_effort="none")
    assert plain.usage.completion_tokens_details.reasoning_tokens == 0
    assert not hasattr(plain.choices[0].message, "reasoning_content")
    counts = []
    for budget in (1, 3):
        reply = ask(server, reasoning_effort="high", extra_body={"thinking_budget": budget})
        message = reply.choices[0].message
        assert (bool(message.reasoning_content), message.content) == (True, CHAT_REPLY)
        counts.append(reply.usage.completion_tokens_details.reasoning_tokens)
    assert counts[1] - counts[0] == 2
    extra = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_budget": 3}
    streamed = deltas(ask(server, stream=True, extra_body=extra, **SPOKEN))
    assert "".join(getattr(delta, "reasoning_content", "") for delta in streamed) == message.reasoning_content
    assert "".join(delta.audio.transcript or "" for delta in streamed if delta.audio) == CHAT_REPLY


def test_every_effort_that_the_package_has_is_taken():
    for effort in get_args(get_args(ReasoningEffort)[0]):
        request = parse(Completion, {"messages": HELLO, "reasoning_effort": effort})
        assert request.arguments(SimpleNamespace(abilities={"thinking"}))["thinking"] == (effort != "none")


def test_a_stop_string_ends_the_text(server):
    choice = ask(server, stop=["y ent", "never"]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("That was m", "stop")
    assert ask(server, stop="!?").choices[0].message.content == CHAT_REPLY


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_stop_string_is_found_across_any_pieces(pieces, stop):
    stops = StopFilter([stop])
    passed = "".join([*(stops.add(piece, final=False) for piece in pieces), stops.add("", final=True)])
    assert passed == "".join(pieces).partition(stop)[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_does_not_fit_is_a_clear_400(server, stream):
    with pytest.raises(openai.BadRequestError, match=r"exceed the context of 4096.*-c") as refusal:
        ask(server, [{"role": "user", "content": "x " * 2100}], max_tokens=100, stream=stream)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
    assert ask(server).choices[0].message.content == CHAT_REPLY


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": -1, "top_k": -1, "seed": -1},
        {"max_tokens": 32000, "top_k": 0, "seed": -7, "top_p": 0},
        {"max_tokens": 4090, "frequency_penalty": 0.5, "presence_penalty": -1},
        {"n_predict": -1, "repeat_penalty": 1.1, "repeat_last_n": -1, "min_p": 0.05, "temperature": 1},
        {"tools": [], "tool_choice": "none", "n": 1, "logit_bias": {}, "stop": None, "repetition_penalty": 1},
    ],
)
def test_what_the_users_of_other_servers_send_is_taken(server, fields):
    assert ask(server, extra_body=fields).choices[0].message.content == CHAT_REPLY


@pytest.mark.slow
def test_sound_and_video_come_as_data_urls(server, shared):
    def tokens(kind, name):
        url = f"data:application/octet-stream;base64,{b64((shared / 'inputs/field' / name).read_bytes())}"
        return ask(server, user({"type": kind, kind: {"url": url}}), max_tokens=1).usage.prompt_tokens

    assert tokens("audio_url", "question.mp3") > ask(server).usage.prompt_tokens + 10
    assert tokens("video_url", "late-audio.mkv") > tokens("audio_url", "late-audio.mkv") + 64


TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "get_time"}}]
FORCED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "get_weather"}}}


def with_parameters(parameters, **more):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]}


def only_of(tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}


@pytest.mark.parametrize("tool", TOOLS)
def test_only_an_allowed_tool_is_called(server, tool):
    reply = ask(server, tools=TOOLS, tool_choice=only_of([tool]), parallel_tool_calls=False)
    assert [each.function.name for each in reply.choices[0].message.tool_calls] == [tool["function"]["name"]]


def test_a_call_is_the_same_whole_and_streamed_and_its_result_is_read(server):
    reply = ask(server, **FORCED, **SPOKEN)
    message = reply.choices[0].message
    (made,) = message.tool_calls
    assert (reply.choices[0].finish_reason, message.content, message.audio) == ("tool_calls", None, None)
    jsonschema.validate(json.loads(made.function.arguments), WEATHER["parameters"])
    with client_of(server) as client, client.chat.completions.stream(model="any", messages=HELLO, **FORCED) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("tool_calls", "get_weather")

    def tokens(result):
        result = {"role": "tool", "tool_call_id": made.id, "content": result}
        answer = ask(server, [*HELLO, message.to_dict(), result], tools=TOOLS)
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (CHAT_REPLY, "stop")
        return answer.usage.prompt_tokens

    assert tokens("rain, 4") - tokens("rain") == len(", 4")


def test_results_are_put_in_the_order_of_their_calls():
    calls = [{"id": name, "function": {"name": "f", "arguments": name}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    request = parse(Completion, {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]})
    assert [each.content for each in read_messages(request.messages, None, Intake())[2:]] == [["a"], ["b"]]


def test_an_answer_in_json_is_parsed_by_the_package(server):
    class Step(BaseModel):
        done: bool
        kind: Literal["walk", "run"]

    class Plan(BaseModel):
        title: str
        first: Step
        days: int | None

    with client_of(server) as client:
        parsed = client.chat.completions.parse(model="any", messages=HELLO, response_format=Plan)
    assert isinstance(parsed.choices[0].message.parsed, Plan)
    streamed = deltas(ask(server, response_format={"type": "json_object"}, stream=True))
    assert isinstance(json.loads("".join(delta.content or "" for delta in streamed)), dict)


PART = "messages[0].content[0]"
UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("request_", "code", "param"),
    [
        ({"messages": []}, "empty_array", "messages"),
        ({"messages": "Hello"}, "invalid_type", "messages"),
        ({"messages": [{"role": "robot", "content": "4"}]}, "invalid_value", "messages[0].role"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "invalid_value", "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "missing_required_parameter", "messages[0].content"),
        ({"messages": user({"type": "image_url"})}, "missing_required_parameter", f"{PART}.image_url.url"),
        ({"messages": user(image("data:image/png;base64,AAAA"))}, "invalid_image_format", f"{PART}.image_url.url"),
        (
            {"messages": user({"type": "input_audio", "input_audio": {"data": "AAAA"}})},
            *("invalid_value", f"{PART}.input_audio.data"),
        ),
        ({"max_tokens": 0}, "integer_below_min_value", "max_tokens"),
        ({"temperature": -1}, "decimal_below_min_value", "temperature"),
        ({"frequency_penalty": 3}, "decimal_above_max_value", "frequency_penalty"),
        ({"n": 2}, "unsupported_parameter", "n"),
        ({"stream": True, "audio": {"format": "mp3"}, **SPOKEN}, "unsupported_value", "audio.format"),
        ({"tools": [{"type": "function", "function": {}}]}, "missing_required_parameter", "tools[0].function.name"),
        ({"tools": TOOLS[:1] * 2}, "invalid_value", "tools[1].function.name"),
        (with_parameters({"type": "text"}), "invalid_function_parameters", "tools[0].function.parameters"),
        (with_parameters({"required": 3}), "invalid_function_parameters", "tools[0].function.parameters"),
        (with_parameters(UNIQUE, strict=True), "invalid_function_parameters", "tools[0].function.parameters"),
        (FORCED | {"tools": TOOLS[1:]}, "invalid_value", "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "missing_required_parameter", "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": only_of(TOOLS)}, "invalid_value", "tool_choice"),
        (
            {"messages": [{"role": "user", "tool_calls": [{"function": {"name": "f"}}]}]},
            *("invalid_value", "messages[0].tool_calls"),
        ),
        ({"tools": TOOLS, "tool_choice": "any"}, "invalid_value", "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "invalid_value", "response_format.type"),
    ],
)
def test_a_bad_request_names_its_cause(server, request_, code, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(server, **request_)
    assert (refusal.value.type, refusal.value.code, refusal.value.param) == ("invalid_request_error", code, param)


def test_a_keyword_that_cannot_be_enforced_is_taken_unless_strict(server):
    assert ask(server, **with_parameters(UNIQUE), tool_choice="required").choices[0].message.tool_calls


def test_a_template_that_refuses_the_roles_is_the_clients_fault():
    template = ChatTemplate(SimpleNamespace(meta={"tokenizer.chat_template": "{{ raise_exception('Alternate') }}"}))
    with pytest.raises(OmniError) as refusal:
        template.render(messages=[])
    reply = error_response(StageError("llm", 1, refusal.value))
    assert reply.status_code == 400
    assert json.loads(reply.body)["error"]["message"] == "the model's chat template refuses these messages: Alternate"


def test_a_url_is_never_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        (server.folder / "picture.jpg").write_bytes(picture())
        for url in (f"http://127.0.0.1:{ours.getsockname()[1]}/a.jpg", (server.folder / "picture.jpg").as_uri()):
            with pytest.raises(openai.BadRequestError, match="data: URL"):
                ask(server, user(image(url)))
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def test_with_one_seat_a_second_call_is_refused_and_a_request_waits(server):
    with ThreadPoolExecutor() as pool:
        with call(server):
            reply = pool.submit(ask, server)
            until(lambda: server.metric("omni_requests_waiting"))
            with call(server) as second:
                assert second.first.error.type == "conflict"
                assert "one conversation at a time" in second.first.error.message
        assert reply.result().choices[0].message.content == CHAT_REPLY


@pytest.mark.slow
def test_the_guard_and_a_client_that_hangs_up(tiny, tmp_path):
    faulty = [__file__.replace("test_openai_chat", "faulty")]
    with Server(tmp_path, "-m", tiny, "--token", "key", program=faulty) as server:
        with pytest.raises(openai.AuthenticationError) as refusal:
            ask(server)
        assert refusal.value.code == "invalid_api_key"
        with pytest.raises(Exception, match="401"), call(server):
            pass
        server.http.headers["Authorization"] = "Bearer key"
        assert server.http.get("/v1/models", headers={"Origin": "http://other.example"}).status_code == 403
        with client_of(server, "key") as client:
            (tmp_path / "vocoder.hold").touch()
            with client.chat.completions.create(model="any", messages=HELLO, stream=True, **SPOKEN):
                until((tmp_path / "vocoder.held").exists)
                assert server.metric("omni_conversation_active")
            until(lambda: not server.metric("omni_conversation_active"))
            (tmp_path / "vocoder.hold").unlink()
            (tmp_path / "vocoder.raise").touch()
            with pytest.raises(openai.APIError, match="vocoder"):
                list(client.chat.completions.create(model="any", messages=HELLO, stream=True, **SPOKEN))


@pytest.mark.slow
def test_lite_answers_a_spoken_question_aloud(lite_server):
    reply = ask(lite_server, user(clip(france())), **SPOKEN, audio={"voice": "alloy", "format": "wav"})
    assert "Paris" in transcribe(*soundfile.read(io.BytesIO(base64.b64decode(reply.choices[0].message.audio.data))))


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["auto", "none"])
def test_lite_answers_from_a_result_and_neither_calls_again_nor_shows_tags(lite_server, choice):
    messages = [{"role": "user", "content": "What is the weather in London?"}]
    called = ask(lite_server, messages, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": '{"sky":"snow","celsius":-2}'}
    (answer,) = ask(lite_server, [*messages, called.to_dict(), result], tools=TOOLS, tool_choice=choice).choices
    assert (answer.finish_reason, answer.message.tool_calls) == ("stop", None)
    assert "snow" in answer.message.content.lower()
    assert not {"<", "{"} & set(answer.message.content)
