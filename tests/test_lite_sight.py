"""`lite`'s sight: when it looks, and on its trained weights, what it sees."""

from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import soundfile
from helpers import converse, only, quiet, results_of, speech_of, text_of, transcribe, write_wav
from lite_inputs import COLOUR, WORD, say, shape, word
from PIL import Image
from test_chat import ask, said

from omni_pipeline import ContextError, Decision, Frame, Heard, Message, Recording, Settings, open_engine
from omni_pipeline.inputs import Step
from omni_pipeline.lite.sight import Gaze

MUTE = {"speech": False, "sampling.temperature": 0}


def looks(pictures, speaking):
    """The frames at which it looks. `speaking` is a range of them, and the turn ends six frames later."""
    gaze, found = Gaze(), {}
    for number, picture in enumerate(pictures):
        step = Step(quiet(0.1), () if picture is None else (picture,), settings=Settings(), cut=lambda: False)
        now = {"began": number == speaking[0], "speaking": number in speaking, "ended": number == speaking[-1] + 6}
        if look := gaze.add(step, **now):
            found[number] = look
    return {number: look.superseded for number, look in found.items()}


def test_a_still_scene_is_encoded_once_as_the_user_begins_whatever_the_cameras_noise():
    noise = np.random.default_rng(0).integers(-10, 11, (4, 480, 640, 3))
    noisy = list((shape("red") + noise).clip(0, 255).astype(np.uint8))
    assert looks(noisy * 10, range(5, 30)) == {5: False}


def test_a_moving_scene_is_encoded_once_a_second_and_only_the_last_is_kept():
    pictures = [np.roll(word("cat"), 10 * number, axis=1) for number in range(40)]
    assert looks(pictures, range(5, 30)) == {5: True, 15: True, 25: False}


def test_a_picture_a_second_is_looked_at_as_it_comes_however_lately_the_user_began():
    pictures = [word(""), *[None] * 9, word("cat"), *[None] * 19]
    assert looks(pictures, range(6, 15)) == {6: True, 10: False}


def test_a_new_scene_is_looked_at_at_once():
    assert looks([shape("red")] * 8 + [shape("blue")] * 12, range(5, 12)) == {5: True, 8: False}


def test_another_word_is_a_change_and_a_late_first_picture_is_not_missed():
    assert looks([word("cat")] * 20 + [word("car")] * 20, range(5, 30)) == {5: True, 20: False}
    assert looks([None] * 32 + [word("cat")] * 8, range(5, 30)) == {35: False}


@pytest.fixture(scope="module")
def engine(lite_models):
    with open_engine(Settings(conversations=2, context=1024)) as engine:
        yield engine


def answers(events):
    turns = sorted({event.turn for event in only(Decision, events) if event.text})
    return [text_of([event for event in only(Decision, events) if event.turn == turn]).lower() for turn in turns]


def write_video(path, pictures, sound):
    with av.open(str(path), "w") as file:
        video = file.add_stream("mpeg4", rate=1, width=640, height=480)
        audio = file.add_stream("aac", rate=16000, layout="mono")
        for picture in pictures:
            file.mux(video.encode(av.VideoFrame.from_ndarray(picture)))
        samples = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
        samples.rate = 16000
        file.mux([*video.encode(), *audio.encode(samples), *audio.encode()])
    return path


@pytest.mark.slow
def test_a_question_over_a_still_gets_the_right_spoken_answer(cli, lite_models, tmp_path):
    Image.fromarray(shape("green", "rectangle")).save(tmp_path / "still.png")
    question = write_wav(tmp_path / "question.wav", quiet(0.3), say(COLOUR))
    words = ["--input", question, "--image", tmp_path / "still.png", "--stream-interval", 0, "-o", tmp_path / "out"]
    code, _, lines = cli("duplex", *words)
    assert (code, [line for line in lines if "converting" not in line]) == (0, [])
    assert "green" in transcribe(*soundfile.read(tmp_path / "out/reply.wav")).lower()


@pytest.mark.slow
def test_each_question_is_about_the_latest_picture_and_earlier_words_are_remembered(engine):
    events = converse(
        engine,
        *(say("My dog is called Max."), quiet(6)),
        *(Frame(quiet(0.2), (shape("blue"),)), say(COLOUR), quiet(4)),
        *(Frame(quiet(0.2), (word("Window"),)), say(WORD), quiet(4)),
        say("What is my dog called?"),
        finish_reply=True,
    )
    _, colour, read, name = answers(events)
    assert ("blue" in colour, "window" in read, "max" in name) == (True, True, True), answers(events)
    assert len(speech_of(events)) > 2 * 24000


@pytest.mark.slow
def test_two_chats_at_once_see_their_own_picture_and_video(engine, tmp_path):
    video = write_video(tmp_path / "word.mp4", [word("Tiger")] * 3, np.concatenate([quiet(0.5), say(WORD)]))
    messages = Message("user", [COLOUR, shape("yellow")]), Message("user", list(Recording(video)))
    with ThreadPoolExecutor() as pool:
        still, moving = pool.map(lambda message: ask(engine, [message], settings=MUTE), messages)
    assert said(still).lower().strip(". ").endswith("yellow")
    assert not said(still).startswith(" ")
    assert "tiger" in said(moving).lower()
    (heard,) = only(Heard, moving)
    assert heard.text.endswith("do you see?")
    assert moving[-1].prompt_tokens < 2 * 64  # three equal pictures count as one


@pytest.mark.slow
def test_without_a_picture_it_talks_as_an_engine_without_vision_does(engine):
    events = ask(engine, [Message("user", "What is the capital of France?")], settings=MUTE)
    assert said(events) == "The capital of France is Paris."


@pytest.mark.slow
def test_more_pictures_than_the_context_holds_are_refused_before_any_is_encoded(engine):
    with engine.chat() as chat, pytest.raises(ContextError, match="raise -c"):
        chat.check([Message("user", [shape("red")] * 16)])


@pytest.mark.slow
def test_the_torch_backend_sees_too(lite_models):
    with open_engine(Settings(backend="torch", context=512, speech=False)) as engine:
        assert "red" in said(ask(engine, [Message("user", [shape("red"), COLOUR])], max_tokens=12)).lower()


@pytest.mark.slow
def test_the_tower_and_the_prompt_match_transformers(lite_models):
    import torch
    from tokenizers import Tokenizer
    from transformers import Idefics3Model

    from omni_pipeline.backends.torch.tokenizer import BpeTokenizer
    from omni_pipeline.lite.llm_file import loadable_llm
    from omni_pipeline.lite.tower import Tower
    from omni_pipeline.lite.vlm_layout import VlmLayout
    from omni_pipeline.llm.layout import Entry
    from omni_pipeline.llm.vocabulary import Vocabulary

    picture = np.asarray(Image.fromarray(word("Tiger") // 2 + shape("red") // 2).resize((512, 512)))
    model = Idefics3Model.from_pretrained(lite_models["vlm"].parent, dtype=torch.float32)
    with torch.no_grad():
        pixels = torch.tensor(picture).permute(2, 0, 1)[None] / 127.5 - 1
        want = model.connector(model.vision_model(pixels).last_hidden_state)[0].numpy()

    def encoded():
        yield (yield from Tower(lite_models, torch.device("cpu")).encode(picture))

    got = results_of(encoded())[-1]
    assert (np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max() < 1e-3

    file = loadable_llm(lite_models, "vlm")
    history = [Entry("user", [[got], ["What is it?"]]), Entry("assistant", [[" A word."]]), Entry("user", [["Which?"]])]
    prompt = VlmLayout(BpeTokenizer(file), Vocabulary(file)).prompt(history, None)
    image = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    turns = [f"User:{image}What is it?", "Assistant: A word.", "User: Which?", "Assistant:"]
    text = "<|im_start|>" + "<end_of_utterance>\n".join(turns)
    theirs = Tokenizer.from_file(str(lite_models["vlm_tokens"])).encode(text, add_special_tokens=False).ids
    assert [each if isinstance(each, int) else model.config.image_token_id for each in prompt] == theirs
