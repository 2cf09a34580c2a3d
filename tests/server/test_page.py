"""Our page, used by keyboard alone."""

import re
import signal
from urllib.parse import urlsplit

import pytest
from browser import chromium, expect, press, tab_to, visit
from helpers import quiet, write_wav
from serving import until
from test_faults import faulty

from omni_pipeline.commands.duplex import SAMPLE
from omni_pipeline.media.recording import read_voice

TALKING = re.compile("listening|thinking|speaking")
TOKEN = "a+b/c=&d"
LIVE_TRACKS = "tracks.filter((track) => track.readyState === 'live').map((track) => track.kind).sort().join()"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Each call's microphone asks the sample's question, and is then silent."""
    with chromium(write_wav(tmp_path_factory.mktemp("page") / "ask.wav", quiet(1), read_voice(SAMPLE))) as browser:
        yield browser


def state_is(page, state):
    expect(page.locator("#state")).to_have_text(state)


def start(page):
    state_is(page, re.compile("ready|stopped|microphone"))
    press(page, "start", "Enter")
    state_is(page, TALKING)


def test_the_page_and_its_files_are_served(server):
    page = server.http.get("/")
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    files = [server.http.get(name) for name in re.findall(r'"(/?page/[^"]+)"', page.text)]
    assert {(file.status_code, file.headers["Cache-Control"]) for file in files} == {(200, "no-cache")}


def test_the_status_gives_the_engine_and_the_free_seats(server):
    with server.session() as client:
        assert server.http.get("/status").json() == {
            "status": "ok",
            "engine": client.created["engine"],
            "free_seats": 0,
        }
    until(lambda: server.http.post("/status").json()["free_seats"] == 1)


@pytest.mark.slow
def test_a_newcomer_asks_and_hears_the_answer(browser, lite_server):
    with visit(browser, lite_server.url) as page:
        state_is(page, "ready")
        page.keyboard.press("Enter")
        expect(page.locator(".user").first).to_contain_text("France")
        expect(page.locator(".assistant").first).to_contain_text("Paris")
        assert page.evaluate("window.loudest") > 0.1
        expect(page.locator("#stage-vocoder")).to_contain_text("ms")
        page.keyboard.press("Enter")
        state_is(page, "stopped")
        assert page.evaluate(LIVE_TRACKS) == ""


@pytest.mark.slow
def test_a_typed_prompt_outlives_a_reload_and_reaches_the_server(browser, server):
    with visit(browser, server.url) as page:
        tab_to(page, "prompt")
        page.keyboard.type("Be brief!")
        page.keyboard.press("Backspace")
        page.reload()
        expect(page.locator("#prompt")).to_have_value("Be brief")
        sent = []
        page.on("websocket", lambda socket: socket.on("framesent", lambda frame: sent.append(frame)))
        start(page)
        assert '"system_prompt":"Be brief"' in sent[0]
        press(page, "mute")
        state_is(page, "muted")
        sent.clear()
        until(lambda: page.wait_for_timeout(100) or len(sent) > 1)
        assert re.search(r'"audio":"A+=*"', sent[-1])


@pytest.mark.slow
def test_the_camera_is_seen_markup_stays_text_and_escape_interrupts(browser, server):
    interruptions = server.metric("omni_interruptions_total")
    with visit(browser, server.url) as page:
        page.evaluate(
            "{ const parse = JSON.parse; JSON.parse = (text) => parse(text.replace(/Hello/, '<b>$&</b>')); 0 }"
        )
        page.evaluate("void (window.opening = new Promise((done) => (window.opened = done)))")
        for _ in range(3):  # on, off and on
            press(page, "camera")
        page.evaluate("opened()")
        start(page)
        page.evaluate("""() => {
          window.announced = 0;
          const everything = { childList: true, characterData: true, attributes: true, subtree: true };
          new MutationObserver(() => window.announced++).observe(document.querySelector("[role=status]"), everything);
        }""")
        expect(page.locator(".assistant").first).to_contain_text("<b>Hello</b>")
        assert int(page.inner_text("#context").split()[0]) > 3 * 66  # the pictures of three seconds at least
        assert page.evaluate(LIVE_TRACKS) == "audio,video"

        def escape_cuts_an_answer():
            state_is(page, "speaking")
            page.keyboard.press("Escape")
            return page.locator(".assistant.cut").count()

        until(escape_cuts_an_answer)
        until(lambda: server.metric("omni_interruptions_total") > interruptions)
        assert page.evaluate("window.announced") == 0

        press(page, "start")
        assert (page.evaluate(LIVE_TRACKS), page.is_checked("#camera")) == ("", False)
        expect(page.locator(".assistant").first).to_be_visible()
        start(page)
        assert not page.locator(".assistant.cut").count()


@pytest.mark.slow
def test_blocked_and_lost_devices_are_named_until_they_are_back(browser, server):
    with visit(browser, server.url, permissions=[]) as page:
        state_is(page, "ready")
        press(page, "start")
        expect(page.locator("#advice")).to_contain_text("The microphone is blocked")
        press(page, "camera")
        expect(page.locator("#notices")).to_contain_text("The camera is blocked")
        page.context.grant_permissions(["microphone", "camera"])
        press(page, "camera")
        expect(page.locator("#notices")).to_be_empty()
        start(page)
        tab_to(page, "interrupt")
        page.context.clear_permissions()
        state_is(page, "microphone lost")
        assert page.evaluate("document.activeElement.id") == "start"


@pytest.mark.slow
def test_a_narrow_page_fits_and_keeps_the_readers_place(browser, server):
    with visit(browser, server.url, viewport={"width": 320, "height": 560}) as page:
        state_is(page, "ready")
        answer = "word " * 200 + "x" * 200
        say = f"import('./page/view.js').then((view) => void view.addLine('assistant', '{answer}'))"
        below = "transcript.scrollHeight - transcript.clientHeight - transcript.scrollTop"
        page.evaluate(say)
        assert page.evaluate(f"transcript.scrollTop > 0 && {below} < 1")
        press(page, "transcript", "Home")
        until(lambda: page.evaluate("transcript.scrollTop") == 0)
        page.evaluate(say)
        assert page.evaluate("transcript.scrollTop") == 0
        assert page.evaluate(
            "[document.documentElement, transcript].every((box) => box.scrollWidth <= box.clientWidth)"
        )


@pytest.mark.slow
def test_it_waits_for_a_seat(browser, server):
    with visit(browser, server.url) as page:
        state_is(page, "ready")
        with server.session():
            press(page, "start")
            state_is(page, "waiting for a seat")
        state_is(page, TALKING)


@pytest.mark.slow
def test_a_token_a_load_a_freeze_and_a_death_are_each_told_apart(browser, tiny, tmp_path):
    (tmp_path / "load.hold").touch()
    server = faulty(tmp_path, tiny, "--token", TOKEN)
    try:
        until(lambda: server.http.get("/health").status_code == 503)
        with visit(browser, server.url) as page:
            state_is(page, "token needed")
            page.keyboard.type("wrong\n")
            state_is(page, "wrong token")
            page.keyboard.type(f"{TOKEN}\n")
            state_is(page, "loading")
            page.keyboard.press("Enter")
            expect(page.locator("#advice")).to_contain_text("starts by itself")
            page.reload()
            state_is(page, "loading")
            press(page, "start")
            (tmp_path / "load.hold").unlink()
            state_is(page, TALKING)

        with visit(browser, f"{server.url}/#token={TOKEN}") as page:
            start(page)
            assert not urlsplit(page.url).fragment
            server.process.send_signal(signal.SIGSTOP)
            state_is(page, "no answer")
            server.process.send_signal(signal.SIGCONT)
            state_is(page, TALKING)
            expect(page.locator("#notices")).to_be_empty()
            server.process.kill()
            state_is(page, "no server")
    finally:
        server.__exit__()
