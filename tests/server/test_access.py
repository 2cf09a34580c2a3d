import socket

import pytest
from helpers import loud, write_wav
from serving import Server, b64, flag, picture, until
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_pipeline import OmniError
from omni_pipeline.server.access import parse_origin
from omni_pipeline.server.running import listen


def test_a_launchers_wide_host_stays_on_loopback(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert "--allow-remote" in server.log


def test_a_connection_sends_small_replies_without_delay():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_paths_must_lie_under_the_roots(server, tmp_path):
    outside = write_wav(tmp_path / "private.wav", loud(1))
    (server.folder / "link.wav").symlink_to(outside)
    output = server.init()
    for name in (outside, tmp_path / "absent.wav", "link.wav", f"../{tmp_path.name}/private.wav"):
        for route, body in (
            ("prefill", {"cnt": 1, "audio_path_prefix": str(name)}),
            ("prefill", {"cnt": 1, "audio_path_prefix": "", "img_path_prefix": str(name)}),
            ("omni_init", {"media_type": 2, "voice_audio": str(name)}),
            ("omni_init", {"media_type": 2, "output_dir": str(name)}),
        ):
            reply = server.post(route, **body)
            assert (reply.status_code, "--allow-path" in reply.text) == (403, True)
    (output / "tts_wav").symlink_to(tmp_path)
    assert server.post("break").status_code == 403
    assert list(tmp_path.iterdir()) == [outside]
    (output / "tts_wav").unlink()


def test_the_real_clients_voices_may_lie_anywhere(server, tmp_path):
    (tmp_path / "assets/ref_audio").mkdir(parents=True)
    voice = str(write_wav(tmp_path / "assets/ref_audio/ref_minicpm_signature.wav", loud(1)))
    assert server.ok("omni_init", media_type=2, duplex_mode=True, voice_audio=voice)["voice_audio_used"]
    assert server.post("prefill", cnt=1, audio_path_prefix=voice).status_code == 403


@pytest.mark.parametrize("origin", ["https://elsewhere.example", "http://127.0.0.1:1", "null"])
def test_a_page_from_elsewhere_cannot_drive_it(server, origin):
    reply = server.http.post("/v1/stream/omni_init", content='{"media_type": 2}', headers={"Origin": origin})
    assert reply.status_code == 403
    with pytest.raises(InvalidStatus, match="403"), server.connect(origin=origin):
        pass
    # Our own page, behind a proxy that --allow-origin does not name, can still load and say what is wrong.
    assert server.http.get("/page/page.js", headers={"Origin": origin}).status_code == 200
    assert "--allow-origin" in server.http.post("/status", headers={"Origin": origin}).json()["error"]["message"]


def test_a_name_that_was_pointed_at_this_machine_is_not_our_origin(server):
    headers = {"Host": "elsewhere.example", "Origin": "http://elsewhere.example"}
    assert server.http.post("/v1/stream/break", headers=headers).status_code == 403
    assert server.http.get("/metrics", headers={"Host": "elsewhere.example"}).status_code == 403
    assert server.http.post("/v1/stream/break", headers={"Origin": server.url}).status_code == 200


def test_a_body_has_a_limit(server):
    reply = server.post("prefill", cnt=1, audio_path_prefix="", text="a" * 2**20)
    assert (reply.status_code, "1 MiB" in reply.text) == (413, True)


def test_a_second_client_is_refused_and_the_first_goes_on(server):
    with server.session() as first:
        with server.session() as second:
            assert second.created["reason"] == "backend_busy"
            assert "one conversation at a time" in second.created["diagnostic"]["message"]
        assert server.post("omni_init", media_type=2).status_code == 409
        server.ok("break")
        first.append(loud(1))
        assert first.receive()["kind"] == "listen"
    until(lambda: not server.metric("omni_conversation_active"))

    output = server.init()
    with server.session() as second:
        assert second.created["reason"] == "backend_busy"
    server.ok("break", reason="duplex_stop")
    assert flag(output)
    with server.session() as second:
        assert second.created["type"] == "session.created"
        assert server.post("prefill", cnt=1, audio_path_prefix="").status_code == 409


def pictures_that_cannot_be_seen_are_an_error(server):
    with server.session("?token=sesame") as client:
        client.append(loud(1), video_frames=[b64(picture())])
        error, answer = client.receive(), client.receive()
        assert (error["error"]["code"], answer["kind"]) == ("no_vision", "listen")
    with server.session("?token=sesame", mode="turn_based") as client:
        client.append(messages=[{"role": "user", "content": [{"type": "image", "data": b64(picture())}]}])
        assert "no vision" in client.receive()["diagnostic"]["message"]


def a_web_app_of_that_origin_alone_can_call(server, origin):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = server.http.options("/v1/chat/completions", headers=asking | {"Origin": origin})
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Origin"]) == (200, origin)
    assert "x-stainless-os" in preflight.headers["Access-Control-Allow-Headers"]
    for token, status in (("sesame", 200), ("wrong", 401)):
        reply = server.http.get("/v1/models", headers={"Origin": origin, "Authorization": f"Bearer {token}"})
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (status, origin)
    stranger = {"Origin": "https://elsewhere.example", "Authorization": "Bearer sesame"}
    for method, headers in (("OPTIONS", asking | stranger), ("GET", stranger)):
        reply = server.http.request(method, "/v1/models", headers=headers)
        assert reply.is_client_error and "Access-Control-Allow-Origin" not in reply.headers

    def realtime(key):
        url = server.url.replace("http", "ws") + "/v1/realtime"
        return connect(url, origin=origin, subprotocols=["realtime", f"openai-insecure-api-key.{key}"], proxy=None)

    with realtime("sesame") as socket:
        assert (socket.subprotocol, "session.created" in socket.recv()) == ("realtime", True)
    with pytest.raises(InvalidStatus, match="401"), realtime("wrong"):
        pass


def test_a_token_and_the_settings_that_allow_more(tiny, tmp_path):
    (tmp_path / "media").mkdir()
    (tmp_path / "server.toml").write_text("force_listen_count = 9\nvision = false\nspeech = false\n")
    env = {
        "OMNI_SERVER_TOKEN": "sesame\r\n",
        "OMNI_SERVER_ALLOW_PATHS": str(tmp_path / "media"),
        "OMNI_SERVER_ALLOW_REMOTE": "1",
        "OMNI_SERVER_CONFIG": str(tmp_path / "server.toml"),
    }
    flags = "-m", tiny, "-s", 5, "--gpu-layers", 0, "--allow-origin", "https://friend.example/"
    with Server(tmp_path / "work", *flags, env=env) as server:
        assert server.http.get("/", headers={"Host": "backend.example"}).status_code == 200
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic ?"}):
            assert server.http.post("/v1/stream/break", headers=headers).status_code == 401
            assert server.http.get("/metrics", headers=headers).status_code == 401
        with pytest.raises(InvalidStatus, match="401"), server.connect():
            pass
        with server.connect("?token=sesame", origin="https://friend.example"):
            pass
        with connect(server.url.replace("http://", "ws://demo:sesame@") + "/backend", proxy=None):
            pass
        a_web_app_of_that_origin_alone_can_call(server, "https://friend.example")
        server.http.headers["Authorization"] = "Bearer sesame"
        assert "omni_init first" in server.post("decode").text
        reply = server.ok("omni_init", media_type=2, duplex_mode=True, output_dir=str(tmp_path / "media"))
        assert (reply["force_listen_count"], reply["seed"], reply["use_tts"]) == (9, 5, False)
        assert "sesame" not in server.log
        server.ok("break", reason="duplex_stop")
        pictures_that_cannot_be_seen_are_an_error(server)


def test_what_cannot_start_is_refused_in_one_line(refused, tiny, tmp_path):
    assert "absent.gguf" in refused("serve", "-m", tmp_path / "absent.gguf")
    assert "--temp" in refused("serve", "-m", tiny, "--temperature", "hot")
    assert "not a folder" in refused("serve", "-m", tiny, "--allow-path", tmp_path / "absent")
    assert "token is blank" in refused("serve", "-m", tiny, "--token", " ")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refused("serve", "-m", tiny, "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    ("given", "origin"),
    [
        ("HTTPS://App.Example:443/talk/", "https://app.example"),
        ("http://localhost:5173", "http://localhost:5173"),
        ("http://[::1]:80", "http://[::1]"),
    ],
)
def test_an_origin_is_spelt_as_a_browser_sends_it(given, origin):
    assert parse_origin(given) == origin


@pytest.mark.parametrize("given", ["*", "app.example", "localhost:5173", "https://*.example", "http://app.example:x"])
def test_an_origin_that_could_never_match_is_refused(given):
    with pytest.raises(OmniError, match="one site with its scheme"):
        parse_origin(given)
