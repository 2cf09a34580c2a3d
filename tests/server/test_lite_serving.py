"""`lite` behind the server: on our page, and fed a second at a time as the Demo feeds it."""

import io

import numpy as np
import pytest
from browser import chromium, expect, press, visit
from helpers import quiet, write_wav
from lite_inputs import COLOUR, WORD, say, shape, sound_of, word
from PIL import Image
from serving import b64, said

pytestmark = pytest.mark.slow


def test_each_input_after_a_wordless_start_gets_its_answer(lite_server, shared):
    seconds = sound_of(shared / "inputs/field/wordless-start.wav")[: 5 * 16000].reshape(5, -1)
    with lite_server.session() as client:
        for number, sound in enumerate(seconds):
            client.append(sound, input_id=number)
            answer = client.receive()
            assert (answer["kind"], answer["input_id"]) == ("listen", number)


def test_a_spoken_question_about_the_cameras_picture(lite_server):
    jpeg = io.BytesIO()
    Image.fromarray(shape("purple")).save(jpeg, "JPEG")
    question = np.concatenate([quiet(0.3), say(COLOUR), quiet(3)])
    events = []
    with lite_server.session(use_tts=False) as client:
        for at in range(0, len(question) - 16000, 16000):
            client.append(question[at : at + 16000], video_frames=[b64(jpeg.getvalue())])
            events.append(client.receive())
        while not said(events) or events[-1]["kind"] != "listen":
            client.append(quiet(1))
            events.append(client.receive())
    assert "purple" in said(events).lower()


def test_the_page_answers_aloud_about_what_its_camera_sees(lite_server, tmp_path):
    Image.fromarray(word("Garden")).save(tmp_path / "camera.mjpeg", "JPEG")
    microphone = write_wav(tmp_path / "ask.wav", quiet(2), say(WORD))
    with chromium(microphone, tmp_path / "camera.mjpeg") as browser, visit(browser, lite_server.url) as page:
        expect(page.locator("#state")).to_have_text("ready")
        press(page, "camera")
        press(page, "start", "Enter")
        expect(page.locator(".assistant").first).to_contain_text("garden", ignore_case=True)
        assert page.evaluate("window.loudest") > 0.1
