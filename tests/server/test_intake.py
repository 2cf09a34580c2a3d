"""A request's media: what is taken, what is refused before any decoding, and what memory is left behind."""

import io
import math
import socket
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import openai
import psutil
import pytest
import soundfile
from PIL import Image
from serving import CHAT_REPLY, Server, b64, until
from test_openai_chat import ask, image, user

from omni_pipeline import ContextError, Frame, OmniError, Options, Settings
from omni_pipeline.server import intake, media
from omni_pipeline.server.demo.messages import ChatInput
from omni_pipeline.server.host import Host
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.openai.messages import read_messages
from omni_pipeline.server.openai.realtime.listener import Listener
from omni_pipeline.server.openai.request import Completion
from omni_pipeline.server.seats import QueueLimits
from omni_pipeline.server.wire import parse

MB = 2**20


def silent_flac(seconds):
    file = io.BytesIO()
    soundfile.write(file, np.zeros(seconds * 8000, np.int16), 8000, format="FLAC")
    return b64(file.getvalue())


def sound_part(data):
    return {"type": "input_audio", "input_audio": {"data": data, "format": "mp3"}}


def photo(width=4032, height=3024):
    file = io.BytesIO()
    Image.new("RGB", (width, height), (200, 30, 30)).save(file, "JPEG")
    return image(f"data:image/jpeg;base64,{b64(file.getvalue())}")


def video(seconds, width, height):
    """One picture a second, each the same packet."""
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("mjpeg", 1, width=width, height=height, pix_fmt="yuvj420p")
        frame = av.VideoFrame.from_ndarray(np.full((height, width, 3), 128, np.uint8), "rgb24")
        (encoded,) = [*stream.encode(frame), *stream.encode(None)]
        for second in range(seconds):
            packet = av.Packet(bytes(encoded))
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1), True
            packet.pts = packet.dts = second
            container.mux(packet)
    return {"type": "video", "data": b64(file.getvalue())}


def read_chat(*parts, context=0, gone=lambda: False):
    _, (message,) = parse(ChatInput, {"messages": user(*parts)}).read(Options(), Intake(context, gone), sees=True)
    return message.content


def read_completion(messages, context=0):
    engine = SimpleNamespace(abilities={"sound", "pictures"})
    return read_messages(parse(Completion, {"messages": messages}).messages, engine, Intake(context))


def forbid_decoding(monkeypatch):
    for module, name in ((media, "SoundTrack"), (intake, "Recording"), (intake, "read_picture")):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("it was decoded"))


def test_a_joined_mp3_is_heard_whole(server, shared):
    path = shared / "inputs/field/joined.mp3"
    part = sound_part(b64(path.read_bytes()))
    with av.open(str(path)) as container:
        seconds = sum(packet.duration * packet.time_base for packet in container.demux() if packet.size)
    (message,) = read_completion(user(part))
    assert len(message.content[0]) / 16000 == pytest.approx(float(seconds), abs=0.25)
    assert ask(server, user(part)).choices[0].message.content == CHAT_REPLY


def test_sound_over_the_total_is_refused_before_any_is_decoded(server, monkeypatch):
    parts = [sound_part(silent_flac(599))] * 30
    with pytest.raises(openai.APIStatusError, match="1800 s in all") as refusal:
        ask(server, user(*parts))
    assert refusal.value.status_code == 413
    forbid_decoding(monkeypatch)
    with pytest.raises(OmniError, match="1800 s in all"):
        read_completion(user(*parts[:2]) * 2)
    with pytest.raises(OmniError, match="1800 s in all"):
        read_chat(*[video(500, 32, 32)] * 4)


def test_a_file_that_understates_its_length_meets_the_same_total(monkeypatch):
    monkeypatch.setattr(intake, "stated_seconds", lambda *_: 0)
    monkeypatch.setattr(intake, "LONGEST_REQUEST_S", 4)
    part = sound_part(silent_flac(2))
    assert len(read_completion(user(part, part))[0].content) == 2
    with pytest.raises(OmniError, match="4 s in all"):
        read_completion(user(part, part, part))


def test_pictures_that_the_context_cannot_hold_are_refused_before_decoding(monkeypatch):
    forbid_decoding(monkeypatch)
    for parts in ([video(70, 32, 32)], [image()] * 70):
        with pytest.raises(ContextError, match="the context holds 4096; raise -c"):
            read_chat(*parts, context=4096)


@pytest.mark.slow
def test_a_video_may_last_600_seconds_and_no_more():
    assert len(read_chat(video(600, 32, 32))) == 600
    with pytest.raises(OmniError, match="limit of 600 s"):
        read_chat(video(601, 32, 32))


@pytest.mark.slow
def test_forty_seconds_of_4k_and_22_photos_are_shrunk_and_taken():
    frames = read_chat(video(40, 3840, 2160), context=4096)
    assert [frame.pictures[0].shape for frame in frames] == [(948, 1686, 3)] * 40
    (message,) = read_completion(user(*[photo()] * 22), context=4096)
    assert [picture.shape for picture in message.content] == [(1735, 2313, 3)] * 22
    assert message.content[0][0, 0].tolist() == pytest.approx((200, 30, 30), abs=2)


@pytest.mark.slow
def test_the_default_bound_on_a_reply_never_keeps_a_video_out(server):
    with server.session(mode="turn_based") as client:
        client.append(messages=user(video(45, 32, 32)))
        done = client.through("response.done")[-1]
    assert (done["text"], done["metrics"]["kv_cache_length"] > 4096 - 1024) == (CHAT_REPLY, True)


def test_an_ordinary_picture_or_short_video_is_not_shrunk():
    still, frame = read_chat(photo(1920, 1080), video(1, 1920, 1080))
    assert still.shape == frame.pictures[0].shape == (1080, 1920, 3)


def test_a_hang_up_stops_the_decoding(monkeypatch):
    decoded = []
    monkeypatch.setattr(intake, "Frame", lambda *fields: decoded.append(1) or Frame(*fields))
    with pytest.raises(OmniError, match="the client has gone"):
        read_chat(video(60, 32, 32), gone=lambda: len(decoded) == 3)
    assert len(decoded) == 3


def test_the_end_of_a_session_stops_its_decoding(monkeypatch):
    host = Host(None, QueueLimits())
    host.engine = SimpleNamespace(settings=Settings())
    lease, decoded = Lease(host, math.inf), []

    def decode(*fields):
        decoded.append(1)
        if len(decoded) == 3:
            lease.close()
        return Frame(*fields)

    monkeypatch.setattr(intake, "Frame", decode)
    with pytest.raises(OmniError, match="the client has gone"):
        parse(ChatInput, {"messages": user(video(20, 32, 32))}).read(Options(), lease.intake(), sees=True)
    assert len(decoded) == 3


@pytest.fixture
def one_heap_server(tiny, tmp_path):
    """glibc keeps the free end of each further heap, which would hide a leak or look like one."""
    with Server(tmp_path, "--model", tiny, env={"MALLOC_ARENA_MAX": "1"}) as server:
        yield server


@pytest.mark.slow
def test_refused_requests_and_abandoned_uploads_leave_no_memory_behind(one_heap_server):
    server = one_heap_server

    def resident():
        server.http.get("/health")
        return psutil.Process(server.process.pid).memory_info().rss

    assert ask(server).choices[0].message.content == CHAT_REPLY
    before = resident()
    refused = user(*[photo(2000, 2000)] * 12, image("data:image/png;base64,AAAA"))  # 144 MB, and then a bad one
    for _ in range(4):
        with pytest.raises(openai.BadRequestError, match=r"content\.12"):
            ask(server, refused)
    abandoned = user(video(60, 3840, 2160))
    for _ in range(3):
        with server.session(mode="turn_based") as client:
            start = resident()
            client.append(messages=abandoned)
            until(lambda: server.metric("omni_conversation_active") and resident() > min(start, before) + 50 * MB)  # noqa: B023
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
        client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 120000000\r\n\r\n")
        client.sendall(bytes(100 * MB))
    until(lambda: resident() < before + 40 * MB)


def test_the_realtime_buffer_holds_exactly_600_seconds():
    listener = Listener()
    for samples in (599 * 24000 + 7, 12345, 24000 - 12352):
        listener.add(np.zeros(samples, np.float32), 24000, None)
    with pytest.raises(OmniError, match="limit of 600 s"):
        listener.add(np.zeros(1, np.float32), 24000, None)
    assert len(listener.take()) == 600 * 16000
