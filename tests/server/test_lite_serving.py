"""`lite` behind the server: on our page, and fed a second at a time as the Demo feeds it."""

import io
import time

import numpy as np
import pytest
from browser import chromium, expect, press, visit
from helpers import quiet, write_wav
from lite_inputs import COLOUR, WORD, say, shape, sound_of, word
from openai_client import france
from PIL import Image
from serving import b64, said, samples

pytestmark = pytest.mark.slow


def test_each_input_after_a_wordless_start_gets_its_answer(lite_server, shared):
    seconds = sound_of(shared / "inputs/field/wordless-start.wav")[: 5 * 16000].reshape(5, -1)
    with lite_server.session() as client:
        for number, sound in enumerate(seconds):
            client.append(sound, input_id=number)
            answer = client.receive()
            assert (answer["kind"], answer["input_id"]) == ("listen", number)


@pytest.mark.parametrize("forced", [False, True], ids=["talked over", "forced to listen"])
def test_speech_never_comes_early_and_what_is_held_back_ends_with_its_turn(lite_server, forced):
    request = np.concatenate([say("Tell me a very long story about a dragon."), quiet(1)])
    with lite_server.session(system_prompt="You tell long stories.") as client:
        began = time.monotonic()
        client.append(request)
        sent_s = 0
        while sent_s < 5:
            story = client.through("audio")[-1]
            sent_s += len(samples(story["audio"])) / 24000
            assert sent_s < time.monotonic() - began + 0.71  # a slow machine only adds to the right side
        if forced:
            client.append(quiet(0.1), force_listen=True)
        client.append(np.concatenate([france(), quiet(1)]))
        while not client.through("listen")[-1].get("interrupted"):
            pass
        assert client.through("audio")[-1]["response_id"] != story["response_id"]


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
