"""Many clients on one engine: admission, the queue, and that none touches another."""

import asyncio
import json
import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openai
import pytest
from helpers import loud, quiet
from openai_client import call, client_of, words
from serving import CHAT_REPLY, Server, said, until
from test_faults import AT_ONCE, holding
from test_openai_chat import HELLO, ask

from omni_pipeline import BusyError, Settings
from omni_pipeline.commands import serve, serve_main
from omni_pipeline.server import seating
from omni_pipeline.server.seats import QueueLimits, Seats

SEATS = 8  # more than asyncio's default pool has threads on a small machine
QUEUE = 20


@pytest.fixture(scope="module")
def _server(tiny, tmp_path_factory):
    flags = "-m", tiny, "--conversations", SEATS, "--queue-size", QUEUE
    with Server(tmp_path_factory.mktemp("seats"), *flags, program=[Path(__file__).with_name("faulty.py")]) as server:
        yield server


@pytest.fixture
def server(_server):
    yield _server
    until(lambda: not _server.metric("omni_conversation_active"))
    assert "Traceback" not in _server.log


@contextmanager
def calls(server, count):
    with ExitStack() as stack:
        clients = [stack.enter_context(server.session(config=AT_ONCE)) for _ in range(count)]
        assert [client.created["type"] for client in clients] == ["session.created"] * count
        yield clients


def all_at_once(server, questions, **request):
    def answer(question):
        reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": question}], **request)
        return reply.choices[0].message.content

    with client_of(server) as client, ThreadPoolExecutor(len(questions)) as pool:
        return list(pool.map(answer, questions))


def test_twenty_simultaneous_requests_are_all_answered_in_batches(server):
    with ThreadPoolExecutor() as pool:
        with holding(server, "llm"):
            replies = pool.submit(all_at_once, server, [f"Question {number}" for number in range(20)])
            until(lambda: server.metric("omni_requests_waiting") == 20 - SEATS)
            assert server.metric("omni_seats") == server.metric("omni_conversation_active") == SEATS
        assert replies.result() == [CHAT_REPLY] * 20
    assert server.metric("omni_batches_total", stage="llm") > server.metric("omni_batches_total", stage="llm", size="1")
    assert re.search(r"8 seats, each of up to \d+ MB on cpu: \d+ MB in all", server.log)


@pytest.mark.slow
def test_lite_gives_each_of_twenty_clients_its_own_answer(lite_server):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}
    countries = [*capitals] * 5
    questions = [f"What is the capital of {country}?" for country in countries]
    for country, reply in zip(
        countries, all_at_once(lite_server, questions, max_tokens=12, temperature=0), strict=True
    ):
        assert [city for city in capitals.values() if city in reply] == [capitals[country]]


def test_a_full_server_refuses_calls_at_once_and_queues_requests_up_to_a_bound(server):
    with ThreadPoolExecutor() as pool:
        with calls(server, SEATS), server.session(mode="turn_based") as chat:
            with server.session() as refused:
                assert refused.created["reason"] == "backend_busy"
                assert "8 conversations at a time" in refused.created["diagnostic"]["message"]
            with call(server) as refused:
                assert "all its seats are taken" in refused.first.error.message
            assert server.post("omni_init", media_type=1).status_code == 409
            chat.append(messages=HELLO)
            replies = pool.submit(all_at_once, server, ["Hello"] * (QUEUE - 1))
            until(lambda: server.metric("omni_requests_waiting") == QUEUE)
            with pytest.raises(openai.ConflictError, match="the queue is full with 20 requests"):
                ask(server)
            server.http.post(f"/sessions/{chat.created['session_id']}/close")
            until(lambda: server.metric("omni_requests_waiting") == QUEUE - 1)
        assert replies.result() == [CHAT_REPLY] * (QUEUE - 1)


def test_a_request_whose_client_hangs_up_leaves_the_queue(server):
    body = json.dumps({"messages": HELLO})
    with calls(server, SEATS):
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            client.sendall(f"{head}{body}".encode())
            until(lambda: server.metric("omni_requests_waiting") == 1)
        until(lambda: not server.metric("omni_requests_waiting"))


def test_every_protocol_is_served_beside_silent_calls_and_an_idle_chat_holds_no_seat(server):
    with calls(server, SEATS - 2), server.session(mode="turn_based") as chat, call(server) as realtime:
        chat.append(messages=HELLO)
        assert chat.through("response.done")[-1]["text"] == CHAT_REPLY
        assert ask(server).choices[0].message.content == CHAT_REPLY
        realtime.type("Hello")
        assert words(realtime.respond(output_modalities=["text"])) == CHAT_REPLY
        server.init(use_tts=False, **AT_ONCE)
        assert said(server.step(1, quiet(1))).startswith("Hello")
        server.ok("break", reason="duplex_stop")
        with calls(server, 1):
            assert server.post("decode").status_code == 409


def test_a_fault_a_bad_message_and_a_vanished_client_touch_no_other(server):
    with calls(server, 4) as (broken, wrong, vanishing, healthy):
        (server.folder / "llm.once").touch()
        broken.append(quiet(1))
        assert broken.through("session.closed")[-1]["reason"] == "backend_error"
        assert server.http.get("/health").status_code == 200
        wrong.append(audio="!")
        assert wrong.receive()["reason"] == "invalid_input"
        vanishing.append(quiet(3))
        vanishing.socket.socket.shutdown(socket.SHUT_RDWR)
        healthy.append(quiet(1))
        assert said(healthy.through("audio")).startswith("Hello")
        until(lambda: server.metric("omni_conversation_active") == 1)


def test_clients_that_hang_up_while_they_start_lose_nobody_a_seat(server):
    with holding(server, "llm") as held:
        for _ in range(SEATS):
            with server.connect() as client:
                client.send(json.dumps({"type": "session.init"}))
                until(held)  # the first has then reached the LLM, and the others start behind it
    until(lambda: not server.metric("omni_conversation_active"))
    with calls(server, SEATS):
        assert server.metric("omni_conversation_active") == SEATS


def test_a_second_that_is_answered_late_is_counted(server):
    before = server.metric("omni_input_seconds_total"), server.metric("omni_late_seconds_total")
    with server.session() as client:
        with holding(server, "apm") as held:
            client.append(loud(1))
            until(held)
            time.sleep(1.1)
        assert client.receive()["kind"] == "listen"
    assert server.metric("omni_input_seconds_total") - before[0] == 1
    assert server.metric("omni_late_seconds_total") - before[1] == 1


class Holder:
    def __init__(self, seats):
        self.closed = asyncio.Event()
        self.expired = False
        self.seats = seats

    def close(self, reason="client_closed"):
        self.reason = reason
        self.closed.set()
        self.seats.release(self)


def test_a_call_goes_first_then_requests_in_their_order_and_an_idle_client_gives_way():
    async def play():
        seats = Seats(1, QueueLimits())
        idle, first, second, live = (Holder(seats) for _ in range(4))
        await seats.take(idle)
        waits = [
            asyncio.create_task(each) for each in (seats.queue(first, 1), seats.queue(second, 1), seats.take(live))
        ]
        await asyncio.sleep(0)
        idle.expired = True
        for holder, wait in ((live, waits[2]), (first, waits[0]), (second, waits[1])):
            await wait
            assert seats.holders == [holder]
            holder.close()
        assert idle.reason == "idle_timeout"

    asyncio.run(play())


@pytest.mark.parametrize(("size", "cause"), [(1, "no seat came free in 0.05 s"), (2**30, "the queue is full")])
def test_the_queue_is_bounded_in_time_and_in_bytes(size, cause):
    async def play():
        seats = Seats(1, QueueLimits(timeout_s=0.05))
        await seats.take(Holder(seats))
        with pytest.raises(BusyError, match=cause):
            await seats.queue(Holder(seats), size)
        assert (seats.queued, seats.refused) == ([], 1)

    asyncio.run(play())


@pytest.mark.parametrize(
    ("given", "fitting", "seats"),
    [({}, 99, 4), ({}, None, 4), ({}, 2, 2), ({}, 0, 1), ({"conversations": 1}, 99, 1), ({"conversations": 9}, 2, 9)],
)
def test_the_default_is_four_seats_if_they_fit_and_a_setting_wins(monkeypatch, given, fitting, seats):
    monkeypatch.setattr(seating, "seats_that_fit", lambda _: fitting)
    assert seating.with_default_seats(Settings(**given)).conversations == seats


def test_the_omni_backend_has_one_seat_and_says_so(tiny):
    settings = seating.with_default_seats(Settings(model=tiny, backend="omni"))
    assert (settings.conversations, seating.describe_seats(settings)[:24]) == (1, "1 seat: the omni backend")


def test_the_launchers_program_asks_for_one_seat(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["omni-pipeline-server"])
    monkeypatch.setattr(serve, "run", lambda args: 0 if args.one_client else 1)
    assert serve_main() == 0
