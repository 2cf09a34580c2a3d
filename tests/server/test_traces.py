"""The real clients' recorded requests. Upstream's replies give the shape, except where they record its faults."""

import json
import re

import pytest
from helpers import REPLY, loud, quiet, write_wav
from serving import (
    CHAT_REPLY,
    Client,
    Server,
    b64,
    events_of,
    flag,
    kinds,
    picture,
    records,
    said,
    samples,
    until,
    wavs,
)


@pytest.fixture
def trace(shared):
    return lambda name: map(json.loads, (shared / f"conformance/traces/{name}.jsonl").read_text().splitlines())


def replay(server, lines, before=lambda line: None):
    """Each line with our reply. The media are made for the call, and deleted as the clients delete theirs."""
    for line in lines:
        before(line)
        request, made = line["request"], []
        for field in ("voice_audio", "audio_path_prefix", "img_path_prefix") if isinstance(request, dict) else ():
            if (name := request.get(field)) and not name.startswith("no/"):
                made.append(path := server.folder / name)
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.suffix == ".png":
                    path.write_bytes(picture("PNG"))
                else:
                    write_wav(path, loud(6) if "ref_audio" in name else quiet(1))
        body = {"content": request} if isinstance(request, str) else {"json": request}
        reply = server.http.request(line["method"], line["path"], **body)
        for path in made:
            path.unlink()
        yield line, reply


def check_shape(line, reply):
    """Return a decode's events, if it is one."""
    assert reply.status_code == 200, (line["path"], reply.text)
    if "sse" not in line:
        assert reply.json()["success"] is True
        assert set(line.get("reply") or ()) <= reply.json().keys()
        return None
    *texts, end, metrics = events = events_of(reply)
    assert all(text.keys() == {"content", "stop", "is_listen", "end_of_turn"} for text in texts)
    assert end.keys() >= line["sse"][-3].keys() and end["end_of_turn"]
    assert metrics.keys() >= line["sse"][-2].keys()
    return events


def output_of(server, lines):
    return server.folder / lines[0]["request"]["output_dir"]


@pytest.mark.parametrize(("name", "first"), [("judge", 1), ("judge_lost_audio", 1), ("comni_duplex", 0)])
def test_duplex_clients(server, trace, name, first):
    lines = list(trace(name))
    lines[0]["request"]["output_dir"] += name
    output = output_of(server, lines)

    def wait_for_speech(line):  # the clients pause before they stop
        if line["path"].endswith("break"):
            until(lambda: not server.metric("omni_queue_items"))

    decodes = [events for pair in replay(server, lines, wait_for_speech) if (events := check_shape(*pair))]
    assert [events[-1]["cnt"] for events in decodes] == list(range(first, first + len(decodes)))
    assert all(events[-1]["apm_ms"] > 0 and events[-1]["vpm_ms"] > 0 for events in decodes)
    assert all(events[0]["is_listen"] for events in decodes[:3])
    text = "".join(map(said, decodes))
    assert (REPLY * 2).startswith(text) and bool(text) == (len(decodes) > 3)
    assert [path.name for path in wavs(output)] == [record["wav"] for record in records(output, "t2w")]
    assert bool(wavs(output)) == bool(text)
    if text:  # Comni's page would run dry before the second WAV, and the judge must find nothing but speech
        made = [record["n_samples"] for record in records(output, "t2w")]
        written = [(path.stat().st_size - 44) // 2 for path in wavs(output)]
        assert written[:2] == [31200 if name == "comni_duplex" else made[0], *made[1:2]] and made[0] < 24000


def test_comni_chat(server, trace):
    lines = list(trace("comni_chat"))
    (events,) = [events for pair in replay(server, lines) if (events := check_shape(*pair))]
    assert said(events) == CHAT_REPLY
    until(lambda: flag(output_of(server, lines) / "round_000"))
    assert wavs(output_of(server, lines) / "round_000")[0].name == "wav_0.wav"


def test_edge_cases(server, trace):
    replies = [reply for _, reply in replay(server, trace("http_edge_cases"))]
    # Upstream answers 200 to a file that does not exist, and to the two decodes with no input that follow.
    assert [reply.status_code for reply in replies] == [200] * 3 + [400] * 3 + [200] * (len(replies) - 6)
    decodes = [events_of(reply) for reply in replies if reply.text.startswith("data:")]
    assert [events[-1]["cnt"] for events in decodes] == [43, 44, 45]


@pytest.mark.slow
def test_errors(tiny, tmp_path, trace):
    lines = list(trace("http_errors"))
    del lines[3]  # a good omni_init, which failed only because that server had no model
    with Server(tmp_path, "-m", tiny, "--no-vision", "--no-tts") as server:
        replies = [reply for _, reply in replay(server, lines)]
    assert [reply.status_code for reply in replies] == [200, 200, *[400] * 7, 200, 400, 400, 404]
    assert replies[0].json() == lines[0]["reply"] and replies[0].headers["X-Engine"] == "comni"
    assert all(reply.json()["error"].keys() == {"message", "type"} for reply in replies if reply.is_error)


def with_media(message):
    def made(note):
        count = re.search(r"(\d+) samples", note[0])
        return b64(picture() if not count else quiet(1) if count[1] == "16000" else loud(int(count[1]) / 16000))

    return json.loads(re.sub(r"<base64 [^>]*>", made, json.dumps(message)))


def sessions(lines):
    """Each session's messages to the backend, and the call that closed it."""
    sent = []
    for line in lines:
        if line.get("ws") == "send":
            sent.append(with_media(line["message"]))
        elif "method" in line:
            yield sent, line["request"]
            sent = []


def replay_socket(server, messages, closing, wait):
    """Every field that the pages send must be known."""
    with server.connect() as socket:
        client = Client(socket)
        client.send(messages[0])
        created, events = client.receive(), []
        assert (created["type"], created["mode"]) == ("session.created", messages[0]["payload"]["mode"])
        for number, message in enumerate(messages[1:]):
            client.send(message)
            events += client.through(wait(number))
        assert server.http.post(f"/sessions/{created['session_id']}/close", json=closing).json()["ok"]
        assert client.through("session.closed")[-1]["reason"] == closing["reason"]
    assert not [text for event in (created, *events) for text in event.get("notices", ()) if "not a field" in text]
    return events


def test_demo_duplex(server, trace):
    ((messages, closing),) = sessions(trace("demo_duplex"))
    # Three forced inputs, a turn of four, a pause, a new turn, and the forced tenth.
    waits = ["listen"] * 3 + ["text"] * 3 + ["listen", "listen", "text", "listen", "listen"]
    events = replay_socket(server, messages, closing, waits.__getitem__)
    assert re.fullmatch(r"l{3}t[ta]+allta*ll", "".join(kind[0] for kind in kinds(events)))
    assert said(events).startswith(REPLY)


def test_demo_chat(server, trace):
    streamed, whole = (replay_socket(server, *each, lambda _: "response.done") for each in sessions(trace("demo_chat")))
    assert said(streamed) == streamed[-1]["text"] == CHAT_REPLY and streamed[-1]["audio"] is None
    assert kinds(whole) == ["response.done"] and whole[0]["text"] == "That was my entire"
    assert len(samples(whole[0]["audio"])) > 12000
