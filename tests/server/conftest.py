from contextlib import ExitStack

import pytest
from serving import Server, until

# What omni-pipeline-server adds and what the judge and Comni pass, with the variables of the judge's scripts.
LAUNCH = "--one-client --host 0.0.0.0 --ctx-size 4096 --n-gpu-layers 99 --repeat-penalty 1.05 --temp 0.7 --seed 42"
DEVICES = {"OMNI_T2W_DEVICE": "gpu", "OMNI_T2M_DEVICE": "gpu:0", "OMNI_VOC_DEVICE": "gpu:0"}


@pytest.fixture(scope="session")
def _tiny_server(tiny, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--model", tiny, *LAUNCH.split(), env=DEVICES) as server:
        yield server


@pytest.fixture(scope="session")
def _lite_server(lite_models, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("lite-server"), "--conversations", 4) as server:
        yield server


def _lend(server):
    logged = len(server.log)
    yield server
    server.ok("break", reason="duplex_stop")

    def is_free():
        with ExitStack() as stack:
            clients = [stack.enter_context(server.session()) for _ in range(int(server.metric("omni_seats")))]
            return all(client.created["type"] == "session.created" for client in clients)

    until(is_free)
    until(lambda: not server.metric("omni_conversation_active"))
    assert "Traceback" not in server.log[logged:]


@pytest.fixture
def server(_tiny_server):
    yield from _lend(_tiny_server)


@pytest.fixture
def lite_server(_lite_server):
    yield from _lend(_lite_server)
