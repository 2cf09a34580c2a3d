"""`serve --replicas` on a real local Ray, and the arithmetic of who gets which card or CPUs."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import openai
import psutil
import pytest
from helpers import quiet
from openai_client import call, client_of, france, sound, words
from serving import CHAT_REPLY, Server, until

from omni_pipeline import OmniError, Settings
from omni_pipeline.server.replicas import binding
from omni_pipeline.server.replicas.binding import Allotment, allot, share
from omni_pipeline.server.replicas.replica import Status
from omni_pipeline.server.replicas.slot import Slot

LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
ONE_SEAT = ("--conversations", 1, "--queue-size", 0)
CLUSTER = """
import sys
from omni_pipeline.server.replicas.cluster import connect
connect(None)
import ray
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def ray_env():
    """Ray's sockets need a shorter path than pytest's folders have."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield {"RAY_TMPDIR": folder}


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def addresses(processes):
    """Both ends of every TCP socket of these processes. A listener has no far end."""
    pids = {process.pid for process in processes}
    own = [each for each in psutil.net_connections("tcp") if each.pid in pids]
    return {end.ip for each in own for end in (each.laddr, each.raddr) if end}


def replica_pids(server, number):
    return [int(pid) for pid in re.findall(rf"replica {number} \(process (\d+) .*is ready", server.log)]


def capital(c, country):
    c.type(f"What is the capital of {country}?")
    return words(c.respond(output_modalities=["text"], max_output_tokens=16))


def complete(server, key="unused", text="Hello", **request):
    with client_of(server, key) as client:
        messages = [{"role": "user", "content": text}]
        chunks = client.chat.completions.create(model="any", messages=messages, stream=True, **request)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


@pytest.mark.slow
def test_two_lite_replicas_refuse_a_third_client_and_survive_a_kill(lite_models, tmp_path, ray_env):
    with Server(tmp_path, "--replicas", 2, "--device", "cpu", "--token", "key", *ONE_SEAT, env=ray_env) as server:
        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["Authorization"] = "Bearer key"
        assert server.http.get("/v1/models").json()["data"][0]["id"] == "lite"
        status = server.http.get("/status").json()
        assert (status["engine"]["name"], status["free_seats"]) == ("lite", 2)
        assert "single process" in server.post("omni_init").json()["error"]["message"]
        (first,), (second,) = until(lambda: replica_pids(server, 0)), until(lambda: replica_pids(server, 1))
        if len(os.sched_getaffinity(0)) > 1:
            assert not os.sched_getaffinity(first) & os.sched_getaffinity(second)

        with client_of(server, "key") as client:
            speech = client.audio.speech.create(model="any", voice="any", input="Good morning.").content
            assert "morning" in client.audio.transcriptions.create(model="any", file=speech).text

        with call(server, "key", "lite-duplex") as a, call(server, "key") as b:
            assert a.first.session.model == "lite-duplex"
            a.speak(france(), quiet(1))
            assert "Rome" in capital(b, "Italy")
            events = a.through("response.done")
            assert ("Paris" in words(events), "Rome" in words(events), len(sound(events)) > 12000) == (
                True,
                False,
                True,
            )

            with pytest.raises(openai.ConflictError, match="the queue is full"):
                complete(server, "key")
            with call(server, "key") as third:
                assert "another client has it" in third.first.error.message
            until(lambda: server.metric("omni_refused_total") == 2)
            assert (server.metric("omni_seats"), server.metric("omni_conversation_active")) == (2, 2)

            os.kill(first, signal.SIGKILL)
            assert "replica that held this conversation has failed" in a.refusal().message
            b.type("Which country did I ask about?")
            assert "Italy" in words(b.respond(output_modalities=["text"], max_output_tokens=24))
            assert server.http.get("/health").status_code == 200

            until(lambda: len(replica_pids(server, 0)) == 2)
            assert "Tokyo" in complete(server, "key", "What is the capital of Japan?", max_tokens=16)
            assert "Madrid" in capital(b, "Spain")
            assert replica_pids(server, 1) == [second]

            front = psutil.Process(server.process.pid)
            processes = [front, *front.children(recursive=True)]
            assert psutil.Process(second) in processes
            assert set() < addresses(processes) <= LOOPBACK
            commands = [" ".join(process.cmdline()) for process in processes if alive(process)]
            assert not any("dashboard/dashboard.py" in command for command in commands)
            assert processes[1].environ()["RAY_USAGE_STATS_ENABLED"] == "0"
            server.process.terminate()
            assert "stopping" in b.refusal().message
        assert server.wait() == 0
        until(lambda: not any(map(alive, processes)))
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_replica_on_an_existing_cluster(tiny, linked_tiny, tmp_path, ray_env):
    env = ray_env | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=os.environ | env, **pipes) as cluster:
        flags = ("--replicas", 1, "--device", "cpu", "--ray-address", cluster.stdout.readline().strip())
        with Server(tmp_path, "-m", tiny, *flags, env=env) as server:
            assert complete(server) == CHAT_REPLY
            assert "4 seats, each of up to" in server.log
            with ThreadPoolExecutor(8) as pool:
                assert list(pool.map(complete, [server] * 8)) == [CHAT_REPLY] * 8
            with server.session(mode="turn_based") as client:
                until(lambda: server.http.get("/status").json()["free_seats"] == 4)  # an open chat holds no seat
                with ExitStack() as calls:
                    created = [calls.enter_context(server.session()).created for _ in range(5)]
                assert [each.get("reason") for each in created] == [None] * 4 + ["backend_busy"]
                client.append(messages=[{"role": "user", "content": "Hello"}])
                assert client.through("response.done")[-1]["text"] == CHAT_REPLY
                assert server.http.post("/sessions/none/close").status_code == 404
                assert server.http.post(f"/sessions/{client.created['session_id']}/close").json()["closed"]
                assert client.receive()["reason"] == "client_closed"
            assert "omni_conversations_total 14" in server.http.get("/metrics?replica=0").text
            (replica,) = map(psutil.Process, replica_pids(server, 0))
            server.process.terminate()
            assert server.wait() == 0
        until(lambda: not alive(replica))

        (audio,) = linked_tiny.parent.glob("audio/*.gguf")
        audio.unlink()
        broken = Server(tmp_path, "-m", linked_tiny, *flags, env=env)
        try:
            assert broken.wait() == 1
        finally:
            broken.__exit__()
        assert re.fullmatch(rf"error: replica 0 .*{audio.name}.*\n", broken.lines[-1]), broken.log
        assert cluster.poll() is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--replicas 0", "1 or more"),
        ("--ray-address 127.0.0.1:1", "--ray-address needs it"),
        ("--replicas 2 --device npu:3", "a card of its own"),
        ("--replicas 2 --numa-node 1", "CPUs of its own"),
    ],
)
def test_flags_that_cannot_hold_are_refused(refused, flags, cause):
    assert cause in refused("serve", "--port", 0, *flags.split())


def test_a_wrong_cluster_address_is_one_line(refused, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address, cause in ((f"127.0.0.1:{closed.getsockname()[1]}", "refused"), ("auto", "HOST:PORT")):
            assert cause in refused("serve", "--port", 0, "--replicas", 1, "--ray-address", address)


def test_a_late_report_of_idle_connections_does_not_hide_a_new_call():
    slot = Slot("replica", Allotment(None), status=Status(idle=frozenset({"ended", "chat", "upload"})))
    slot.connections = {"chat": True, "upload": False, "new call": True, "new request": False}
    assert (slot.load, slot.sockets) == (2, 1)


def test_each_replica_gets_a_card_or_a_place_on_a_machine():
    cards = [("a", {"CPU": 8, "NPU": 2}), ("b", {"CPU": 8, "NPU": 1}), ("head", {})]
    assert allot(Settings(), 3, cards) == [Allotment("NPU")] * 3
    assert allot(Settings(), 1, [("a", {"GPU": 1})]) == [Allotment("GPU")]
    assert allot(Settings(device="cpu"), 3, cards) == [
        Allotment(None, "a", 0, 2),
        Allotment(None, "b", 0, 1),
        Allotment(None, "a", 1, 2),
    ]
    with pytest.raises(OmniError, match="Ray has 3 NPU"):
        allot(Settings(), 4, cards)
    with pytest.raises(OmniError, match="Ray has no GPU"):
        allot(Settings(device="cpu").changed({"stages.flow.device": "cuda"}), 1, cards)


@pytest.mark.parametrize(
    ("sharers", "shares"),
    [
        (2, [(0, {0, 1, 2, 3}), (1, {4, 5})]),
        (3, [(0, {0, 1}), (1, {4, 5}), (0, {2, 3})]),
        (6, [(0, {0}), (1, {4}), (0, {1}), (1, {4}), (0, {2, 3}), (1, {5})]),
    ],
)
def test_replicas_take_numa_nodes_in_turn_and_then_divide_them(tmp_path, monkeypatch, sharers, shares):
    for node, cpus in enumerate(("0-3", "4-7", "8-11")):
        (folder := tmp_path / f"devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(cpus)
    monkeypatch.setattr(binding, "allowed_cpus", lambda: frozenset(range(6)))
    assert [share(Allotment(None, "a", rank, sharers), tmp_path) for rank in range(sharers)] == shares
