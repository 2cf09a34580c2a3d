"""/v1/models and /v1/chat/completions, through the official package."""

import base64
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import av
import numpy as np
import openai
import pytest
import soundfile
from helpers import loud, transcribe
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from openai_client import call, client_of, france, pcm
from serving import CHAT_REPLY, Server, b64, picture, until

from omni_pipeline.errors import OmniError, StageError
from omni_pipeline.llm.template import ChatTemplate
from omni_pipeline.server.errors import error_response
from omni_pipeline.server.openai.completions import StopFilter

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
        assert [model.id for model in client.models.list()] == [tiny.stem]
        assert client.models.retrieve(tiny.stem).id == ask(server).model
        with pytest.raises(openai.NotFoundError, match=tiny.stem):
            client.models.retrieve("gpt-4o")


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
def test_too_much_for_the_context_is_a_clear_400(server, stream):
    with pytest.raises(openai.BadRequestError, match=r"4090 for the reply exceed the context of 4096.*-c") as refusal:
        ask(server, max_tokens=4090, stream=stream)
    assert refusal.value.code == "context_length_exceeded"
    assert ask(server).choices[0].message.content == CHAT_REPLY


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages.0.role"),
        ({"messages": user({"type": "image_url"})}, "messages.0.content.0.image_url.url is required"),
        ({"messages": user(image("data:image/png;base64,AAAA"))}, "messages.0.content.0.image_url.url"),
        ({"messages": user({"type": "input_audio", "input_audio": {"data": "AAAA"}})}, "input_audio.data"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"n": 2}, "n is not supported"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools is not supported"),
        ({"stream": True, "audio": {"format": "mp3"}, **SPOKEN}, "pcm16"),
    ],
)
def test_a_bad_request_names_its_cause(server, request_, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(server, **request_)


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
        with pytest.raises(openai.AuthenticationError):
            ask(server)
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
