import asyncio
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partialmethod
from pathlib import Path

import psutil
import pytest
from helpers import loud, quiet
from serving import PATIENCE_S, Client, Server, events_of, kinds, said, until
from websockets.exceptions import ConnectionClosed

from omni_pipeline import Frame, Options, Settings, open_engine
from omni_pipeline.minicpm.hearing import Hearing
from omni_pipeline.runtime.watchdog import Pulse
from omni_pipeline.server import wire
from omni_pipeline.server.host import Host
from omni_pipeline.server.seats import QueueLimits

AT_ONCE = {"force_listen_count": 0}


def faulty(folder, tiny, *flags, env=None):
    return Server(folder, "-m", tiny, "--one-client", *flags, env=env, program=[Path(__file__).with_name("faulty.py")])


@contextmanager
def holding(server, stage):
    (server.folder / f"{stage}.held").unlink(missing_ok=True)
    (server.folder / f"{stage}.hold").touch()
    try:
        yield (server.folder / f"{stage}.held").exists
    finally:
        (server.folder / f"{stage}.hold").unlink()


def talks(server):
    until(lambda: not server.metric("omni_conversation_active"))
    with server.session(config=AT_ONCE) as client:
        client.append(quiet(1))
        assert said(client.through("audio")).startswith("Hello")
    until(lambda: not server.metric("omni_conversation_active"))


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "load.hold").touch()
    server = faulty(folder, tiny)
    server.health_while_loading = server.http.get("/health")
    (folder / "load.hold").unlink()
    with server:
        yield server


def test_health_says_loading_until_it_can_serve(server):
    assert (server.health_while_loading.status_code, server.health_while_loading.json()["status"]) == (503, "loading")
    assert server.http.get("/v1/health").json() == {"status": "ok", "engine": "comni"}
    assert server.http.head("/health").status_code == 200
    assert server.metric("omni_ready") == 1


@pytest.mark.parametrize("stage", ["vpm", "apm", "llm", "tts", "flow", "vocoder"])
def test_a_stage_that_raises_ends_only_its_conversation(server, stage):
    with server.session(config=AT_ONCE) as client:
        (server.folder / f"{stage}.once").touch()
        client.append(quiet(1))
        closed = client.through("session.closed")[-1]
    assert closed["reason"] == "backend_error"
    assert f"the {stage} stage failed" in closed["diagnostic"]["message"]
    assert server.metric("omni_failures_total", stage=stage) == 1
    talks(server)


def test_health_pings_and_break_answer_during_compute(server):
    server.init(**AT_ONCE)
    server.prefill(1, quiet(1))
    with ThreadPoolExecutor() as pool:
        with holding(server, "llm") as held:
            decode = pool.submit(server.post, "decode")
            until(held)
            assert server.http.get("/health").status_code == 200
            assert server.post("decode").status_code == server.post("omni_init", media_type=2).status_code == 409
            server.ok("break", reason="duplex_stop")
        assert events_of(decode.result())[0]["is_listen"]
    with server.session() as client, holding(server, "apm") as held:
        for _ in range(20):
            client.append(quiet(1))
        until(held)
        assert client.socket.ping().wait(60)


def test_a_failed_decode_is_a_500_and_the_next_conversation_works(server):
    talks(server)
    output = server.init(**AT_ONCE)
    server.prefill(1, quiet(1))
    (server.folder / "llm.once").touch()
    for reply in (server.post("decode"), server.post("prefill", cnt=2, audio_path_prefix="")):
        assert (reply.status_code, "the llm stage failed" in reply.text) == (500, True)
    server.ok("reset")
    (output / "stage_timing.jsonl").mkdir()
    server.prefill(1, quiet(1))
    assert "cannot write to" in server.post("decode").text
    server.init(**AT_ONCE)
    assert said(server.step(1, quiet(1)))
    server.ok("break", reason="duplex_stop")
    with server.session() as client:
        assert client.created["type"] == "session.created"


def test_a_client_that_vanishes_frees_the_engine(server):
    talks(server)
    with server.session(config=AT_ONCE) as client:
        for _ in range(20):
            client.append(quiet(1))
        client.through("text")
        client.socket.socket.shutdown(socket.SHUT_RDWR)
        talks(server)


def test_input_that_piles_up_has_a_limit(server):
    with server.session() as client, holding(server, "apm"):
        with suppress(ConnectionClosed):
            for _ in range(20):
                client.append(loud(5))
        assert client.receive()["reason"] == "overloaded"
    talks(server)


def test_a_send_that_finds_no_room_gives_up(monkeypatch):
    class Full:
        async def send_text(self, _):
            await asyncio.Event().wait()

    monkeypatch.setattr(wire, "SEND_S", 0)
    with pytest.raises(wire.SlowClientError):
        asyncio.run(wire.send_json(Full(), {"type": "session.created"}))


@pytest.mark.slow
def test_conversations_leave_no_threads_or_descriptors_behind(server):
    def held():
        process = psutil.Process(server.process.pid)
        return process.num_threads(), process.num_fds()

    talks(server)
    before = held()
    for _ in range(25):
        with server.session() as client:
            client.append(loud(1))
            assert client.receive()["kind"] == "listen"
        until(lambda: not server.metric("omni_conversation_active"))
    assert all(now <= then + 3 for now, then in zip(held(), before, strict=True))  # the worker pool may still grow


@pytest.mark.parametrize(("fault", "cause"), [("raise", "broken on purpose"), ("hold", "no progress in 3 s")])
@pytest.mark.slow
def test_a_dead_engine_ends_the_process(tiny, tmp_path, fault, cause):
    with faulty(tmp_path, tiny, "--no-vision", "--stall-timeout", 3 if fault == "hold" else 120) as server:
        with server.session(config=AT_ONCE) as client:
            (tmp_path / f"vocoder.{fault}").touch()
            client.append(quiet(1))
            assert cause in client.through("session.closed")[-1]["diagnostic"]["message"]
        assert server.wait() == 1
        assert server.lines[-1].startswith("error: the vocoder stage failed") and cause in server.lines[-1]


@pytest.mark.slow
def test_a_stage_that_is_still_stuck_when_its_client_leaves_is_noticed(tiny, monkeypatch):
    async def abandon():
        engine = open_engine(Settings(model=tiny, vision=False, speech=False))
        host, stuck, release = Host(lambda: engine, QueueLimits()), threading.Event(), threading.Event()
        host.open()
        with closing(await host.lease()) as lease:
            live = await lease.begin(Options())
            monkeypatch.setattr(Hearing, "second", lambda *_: stuck.set() or iter(release.wait, True))
            await live.push(Frame(quiet(1)))
            await asyncio.to_thread(stuck.wait)
        monkeypatch.setattr(Pulse, "tick", partialmethod(Pulse.tick, 5))
        await host.died.wait()
        release.set()
        await host.close()
        return host

    assert "the apm stage failed at frame 1: no progress" in str(asyncio.run(abandon()).failure)


@pytest.mark.slow
def test_sigterm_tells_the_client_and_frees_the_port_even_with_a_stage_stuck(tiny, tmp_path):
    with faulty(tmp_path, tiny, "--no-vision", "--no-tts") as server, server.session() as client:
        with holding(server, "llm") as held:
            client.append(quiet(1))
            until(held)
            server.process.send_signal(signal.SIGTERM)
            assert client.receive()["reason"] == "server_shutdown"
            assert server.wait() == 0
        assert "Traceback" not in server.log
        socket.create_server(("127.0.0.1", int(server.url.rpartition(":")[2]))).close()


@pytest.mark.slow
def test_a_missing_model_file_ends_the_process_and_is_named(linked_tiny, tmp_path):
    (linked_tiny.parent / "token2wav-gguf/hifigan2.gguf").unlink()
    server = Server(tmp_path / "work", "-m", linked_tiny)
    assert server.wait() == 1
    assert "hifigan2.gguf" in server.lines[-1] and "Traceback" not in server.log


@pytest.mark.slow
def test_a_client_that_left_during_the_load_takes_no_seat_and_a_patient_one_is_kept(tiny, tmp_path):
    (tmp_path / "load.hold").touch()
    server = faulty(tmp_path, tiny, env={"PATIENCE_S": "1"})
    try:
        with server.connect() as abandoned:
            Client(abandoned).send({"type": "session.init"})
        with server.connect() as socket:
            client = Client(socket)
            client.send({"type": "session.init"})
            client.append(quiet(1))
            assert socket.ping().wait(PATIENCE_S)
            time.sleep(2.5)  # longer than the server waits for a pong
            (tmp_path / "load.hold").unlink()
            assert kinds(client.through("listen")) == ["session.created", "listen"]
        assert server.metric("omni_conversations_total") == 1
    finally:
        server.__exit__()
