"""Clients that stop reading, or read too slowly. The server's patience is cut from 20 s to 2 s."""

import json
import socket
from pathlib import Path

import pytest
from helpers import quiet
from serving import Server, b64, until
from test_faults import AT_ONCE, talks
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    program = [Path(__file__).with_name("faulty.py")]
    with Server(tmp_path_factory.mktemp("slow"), "-m", tiny, env={"PATIENCE_S": "2"}, program=program) as server:
        yield server


class Unread:
    """A WebSocket that reads only when it is told to. Libraries read on a thread of their own."""

    def __init__(self, server, route):
        uri = parse_uri(server.url.replace("http", "ws") + route)
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.socket.connect((uri.host, uri.port))
        self.protocol = ClientProtocol(uri, max_size=None)
        self.protocol.send_request(self.protocol.connect())
        self.socket.sendall(b"".join(self.protocol.data_to_send()))
        self.protocol.receive_data(self.socket.recv(4096))

    def send(self, message):
        self.protocol.send_text(json.dumps(message).encode())
        self.socket.sendall(b"".join(self.protocol.data_to_send()))

    def sip(self):
        """Read a little, and answer any ping in it."""
        self.protocol.receive_data(self.socket.recv(256))
        self.socket.sendall(b"".join(self.protocol.data_to_send()))

    def last_event(self):
        with self.socket:
            while self.protocol.close_rcvd is None:
                data = self.socket.recv(65536)
                assert data, "it was cut off with no goodbye"
                self.protocol.receive_data(data)
        frames = [each for each in self.protocol.events_received() if isinstance(each, Frame)]
        return json.loads([frame for frame in frames if frame.opcode is Opcode.TEXT][-1].data)


def test_a_client_that_never_reads_loses_its_seat_and_can_still_learn_why(server):
    duplex = Unread(server, "/backend")
    duplex.send({"type": "session.init", "payload": {"config": AT_ONCE}})
    duplex.send({"type": "input.append", "input": {"audio": b64(quiet(4))}})
    realtime = Unread(server, "/v1/realtime")
    for route in ("/backend", "/v1/realtime"):
        until(lambda route=route: f"{route}: the client has not read what it was sent 2 s ago" in server.log)
    assert not server.metric("omni_conversation_active")
    duplex.send({"type": "input.append", "input": {"audio": b64(quiet(1))}})
    assert duplex.last_event()["reason"] == "slow_client"
    assert "has not read" in realtime.last_event()["error"]["message"]
    talks(server)
    assert "Traceback" not in server.log


def test_a_client_that_reads_too_slowly_is_told_why_and_so_is_the_log(server):
    logged = len(server.log)
    client = Unread(server, "/backend")
    client.send({"type": "session.init", "payload": {"config": AT_ONCE}})
    client.send({"type": "input.append", "input": {"audio": b64(quiet(4))}})

    def is_cut_off():  # at the pace of `until`, a second of speech takes ten or more to read
        client.sip()
        return "/backend: the client has not read what it was sent 2 s ago" in server.log[logged:]

    until(is_cut_off)
    goodbye = client.last_event()
    assert (goodbye["type"], goodbye["reason"]) == ("session.closed", "slow_client")
    assert "has not read" in goodbye["diagnostic"]["message"]
    talks(server)
    assert "Traceback" not in server.log
