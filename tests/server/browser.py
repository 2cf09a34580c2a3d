"""Our page in headless Chromium, with a WAV as the microphone and a test pattern as the camera."""

import shutil
from contextlib import contextmanager

import pytest
from helpers import unavailable
from serving import PATIENCE_S

# Notes the loudest sample that the page hands to the speaker, and every track that it is given.
OBSERVER = """
window.loudest = 0;
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (...when) {
  window.loudest = this.buffer.getChannelData(0).reduce((a, b) => Math.max(a, b), window.loudest);
  start.apply(this, when);
};
window.tracks = [];
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wish) => {
  const stream = await open(wish);
  window.tracks.push(...stream.getTracks());
  await window.opening; // a test can make a device slow to open
  return stream;
};
"""
QUIET = ["--no-proxy-server", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=1000 * PATIENCE_S)
    return expect(locator)


@contextmanager
def chromium(microphone=None, camera=None):
    """`camera` is a Y4M or MJPEG file."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or unavailable("needs chromium")
    api = pytest.importorskip("playwright.sync_api")
    flags = [*QUIET, "--use-fake-device-for-media-stream"]
    if microphone:
        flags.append(f"--use-file-for-fake-audio-capture={microphone}%noloop")
    if camera:
        flags.append(f"--use-file-for-fake-video-capture={camera}")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        yield browser
        browser.close()


@contextmanager
def visit(browser, url, **options):
    """A new tab, which may use the microphone and the camera. It must log no error but a request's refusal."""
    options = {"viewport": {"width": 1000, "height": 560}, "permissions": ["microphone", "camera"]} | options
    faults = []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(1000 * PATIENCE_S)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.add_init_script(OBSERVER)
        page.goto(url)
        yield page
    assert not [fault for fault in faults if "401" not in fault and "ERR_CONNECTION" not in fault]


def tab_to(page, name):
    """Move the focus to the element with this id, by the Tab key alone."""
    for _ in range(12):
        if page.evaluate("document.activeElement.id") == name:
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches #{name}")


def press(page, name, key="Space"):
    tab_to(page, name)
    page.keyboard.press(key)
