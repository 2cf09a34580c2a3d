"""Overload, aborts and made-up messages."""

import signal
from pathlib import Path

import httpx
import pytest
from helpers import ROOT, loud, quiet
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AliasChoices
from serving import Server, b64, picture, said, until
from test_faults import AT_ONCE, faulty, holding, talks
from websockets.exceptions import ConnectionClosed

from omni_pipeline import Decision, Dropped, OmniError, Options
from omni_pipeline.server.access import Access
from omni_pipeline.server.demo import messages
from omni_pipeline.server.demo.order import Order
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.live import Update
from omni_pipeline.server.stream import requests
from omni_pipeline.server.wire import parse


@pytest.mark.slow
def test_a_client_of_a_slow_server_is_told_and_every_input_is_answered(tiny, tmp_path):
    with faulty(tmp_path, tiny, "--set", "max_lag=2") as server:
        with server.session() as client:
            with holding(server, "vpm"):
                for number in range(4):
                    client.append(loud(1), video_frames=[b64(picture())], input_id=number)
                lost = [client.receive() for _ in range(2)]
            kept = [client.receive() for _ in range(2)]
        assert [(each["input_id"], each["kind"]) for each in lost + kept] == [(n, "listen") for n in (2, 3, 0, 1)]
        assert ["pictures are dropped" in each for each in lost[0]["notices"]] == [True, False]
        assert (kept[1]["metrics"]["dropped_frames"], kept[1]["metrics"]["dropped_pictures"]) == (2, 3)
        assert [server.metric("omni_dropped_total", what=what) for what in ("frames", "pictures")] == [2, 3]
        talks(server)


def test_a_dropped_input_does_not_end_the_open_turn():
    order = Order(speech=True)
    events = Decision(state="speak", text="So", turn=0), Dropped(pictures=0, samples=16000)
    assert [delta.kind for event in events for delta in order.add(Update(event, answered_ms=1))] == ["text", "text"]


@pytest.mark.slow
def test_a_native_abort_ends_the_server(tiny, tmp_path):
    with Server(tmp_path, "-m", tiny, "--no-vision", program=[ROOT / "tests/broken.py", "abort"]) as server:
        with server.session(config=AT_ONCE) as client, pytest.raises(ConnectionClosed):
            client.append(quiet(4))
            assert said(client.through("session.closed"))
        assert (server.wait(), server.lines[-1]) == (-signal.SIGABRT, "here.c:1: broken on purpose\n")
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")


def test_a_url_cannot_control_the_servers_terminal(server):
    assert server.http.post("/sessions/%1B[2J/close").status_code == 404
    assert until(lambda: "[2J/close" in server.log) and "\x1b" not in server.log


def names(model):
    for name, field in model.model_fields.items():
        alias = field.validation_alias
        yield from (
            (getattr(each, "path", [each])[0] for each in alias.choices) if isinstance(alias, AliasChoices) else [name]
        )


PARTS = [messages.InitConfig, messages.DemoPart, messages.DemoMessage, messages.GenerationKnobs]
LEAVES = [
    None,
    True,
    0,
    -1,
    2,
    10**30,
    0.5,
    float("nan"),
    "",
    "user",
    "audio",
    "video",
    "\0",
    "\ud800",
    b64(quiet(0.2)),
]
VALUES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(sorted({name for model in PARTS for name in names(model)})), inner, max_size=2
        )
    ),
    max_leaves=4,
)
QUESTION = {"messages": [{"role": "user", "content": "Hi"}]}
USES = {
    messages.SessionInit: ({}, lambda body, _: body.options()),
    messages.DuplexInput: ({"audio": LEAVES[-1]}, lambda body, _: body.frame(sees=True)),
    messages.ChatInput: (QUESTION, lambda body, _: body.read(Options(), Intake(), sees=True)),
    requests.OmniInit: ({"media_type": 2}, lambda body, access: requests.Setup().changed(body, access).options()),
    requests.SessionConfig: ({}, lambda body, access: requests.Setup().changed(body, access).options()),
    requests.Decode: ({}, lambda body, _: body.settings()),
}


@pytest.mark.parametrize("model", USES, ids=lambda model: f"{model.__module__.split('.')[2]}.{model.__name__}")
@given(data=st.data())
def test_any_message_is_understood_or_refused_with_a_reason(tmp_path_factory, model, data):
    valid, use = USES[model]
    access = Access(roots=(Path(tmp_path_factory.getbasetemp()),), token=None, remote=False, origins=())
    use(parse(model, valid), access)
    changes = data.draw(st.dictionaries(st.sampled_from(sorted(set(names(model)))), VALUES, min_size=1, max_size=2))
    try:
        use(parse(model, valid | changes), access)
    except OmniError as error:
        assert str(error).strip()
