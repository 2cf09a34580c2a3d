import re
import shutil
from contextlib import contextmanager

import pytest
from helpers import quiet, unavailable, write_wav
from serving import PATIENCE_S, until

from omni_pipeline.commands.duplex import SAMPLE
from omni_pipeline.media.recording import read_voice

# Notes the loudest sample that the page hands to the speaker.
LISTENER = """
window.loudest = 0;
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (...when) {
  window.loudest = this.buffer.getChannelData(0).reduce((a, b) => Math.max(a, b), window.loudest);
  start.apply(this, when);
};
"""


@contextmanager
def browse(server, microphone):
    """The page in headless Chromium, with a WAV as the microphone and a test pattern as the camera."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or unavailable("needs chromium")
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=1000 * PATIENCE_S)
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", "--no-proxy-server"]
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=[*flags, f"--use-file-for-fake-audio-capture={microphone}%noloop"]
        )
        page, faults = browser.new_page(viewport={"width": 1000, "height": 560}), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.add_init_script(LISTENER)
        page.goto(server.url)
        yield page, api.expect
        browser.close()
    assert not faults


def test_the_page_and_its_files_are_served(server):
    page = server.http.get("/")
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    names = re.findall(r'"(/?page/[^"]+)"', page.text)
    assert {server.http.get(name).status_code for name in names} == {200}


@pytest.mark.slow
def test_real_keys_type_a_prompt_move_the_focus_and_interrupt(server, tmp_path):
    with browse(server, write_wav(tmp_path / "silence.wav", quiet(1))) as (page, expect):
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement.tagName") != "BODY"
        page.click("#prompt")
        page.keyboard.type("Be brief!")
        page.keyboard.press("Backspace")
        assert page.input_value("#prompt") == "Be brief"
        interruptions = server.metric("omni_interruptions_total")
        page.focus("#start")
        page.keyboard.press("Enter")
        expect(page.locator("#state")).to_have_text(re.compile("listening|speaking"))

        def escape_interrupts():
            page.keyboard.press("Escape")
            return server.metric("omni_interruptions_total") > interruptions

        until(escape_interrupts)


@pytest.mark.slow
def test_a_newcomer_asks_and_hears_the_answer(lite_server, tmp_path):
    with browse(lite_server, write_wav(tmp_path / "ask.wav", quiet(2), read_voice(SAMPLE), quiet(2))) as (page, expect):
        page.click("#start")
        expect(page.locator(".user").first).to_contain_text("France")
        expect(page.locator(".assistant").first).to_contain_text("Paris")
        assert page.evaluate("window.loudest") > 0.1
        expect(page.locator("#stages tr")).to_contain_text(["ms"] * 6)
        expect(page.locator("#camera")).to_be_disabled()
        page.click("#start")
        expect(page.locator("#state")).to_have_text("stopped")


@pytest.mark.slow
def test_the_camera_is_seen_markup_stays_text_and_the_button_interrupts(server, tmp_path):
    interruptions = server.metric("omni_interruptions_total")
    with browse(server, write_wav(tmp_path / "silence.wav", quiet(1))) as (page, expect):
        page.evaluate(
            "{ const parse = JSON.parse; JSON.parse = (text) => parse(text.replace(/Hello/, '<b>$&</b>')); 0 }"
        )
        page.check("#camera")
        page.click("#start")
        expect(page.locator(".assistant").first).to_contain_text("<b>Hello</b>")
        page.evaluate("""() => new Promise((done) => {
          // Pressed in the same moment as a turn's text appears, however slow this machine is.
          new MutationObserver((_, observer) => {
            observer.disconnect();
            done(document.getElementById("interrupt").click());
          }).observe(document.getElementById("transcript"), { childList: true });
        })""")
        expect(page.locator(".assistant.cut")).to_have_count(1)
        until(lambda: server.metric("omni_interruptions_total") > interruptions)

        assert int(page.inner_text("#context").split()[0]) > 4 * 66  # the pictures of four seconds at least
