import numpy as np
import pytest
from helpers import REPLY, loud, quiet
from serving import CHAT_REPLY, Client, b64, kinds, picture, said, samples
from websockets.exceptions import ConnectionClosed

from omni_pipeline import Decision, Interrupted, Speech
from omni_pipeline.server.demo.order import Order
from omni_pipeline.server.demo.pacer import Pacer
from omni_pipeline.server.live import Update

AT_ONCE = {"force_listen_count": 0}
HELLO = [{"role": "user", "content": "Say hello."}]


def first_positions(server, step=None, **payload):
    with server.session(**payload) as client:
        client.append(**step or {"sound": loud(1)})
        positions = client.receive()["metrics"]["kv_cache_length"]
        close(server, client)
        return positions


def close(server, client, **body):
    return server.http.post(f"/sessions/{client.created['session_id']}/close", json=body)


def test_listen_waits_for_the_turns_last_audio(server):
    with server.session(config={"force_listen_count": 2}) as client:
        assert (client.created["type"], client.created["mode"]) == ("session.created", "full_duplex")
        for number in range(7):  # all at once, so that the LLM runs well ahead of the speech
            client.append(quiet(1), input_id=number)
        assert [(each["kind"], each["input_id"]) for each in (client.receive(), client.receive())] == [
            ("listen", 0),
            ("listen", 1),
        ]
        turn = client.through("listen")
        assert said(turn) == REPLY
        assert len({event["response_id"] for event in turn}) == 1
        assert sum(len(samples(event["audio"])) for event in turn if event["kind"] == "audio") > 3 * 24000
        after = client.receive()
        assert (after["kind"], after["input_id"], "response_id" in after) == ("listen", 6, False)

        assert close(server, client, reason="user_stop").json()["closed"]
        assert client.receive()["reason"] == "user_stop"
        assert close(server, client).status_code == 404
        with pytest.raises(ConnectionClosed) as closed:
            client.receive()
        assert closed.value.rcvd.code == 1000


def test_forced_listening_cuts_the_speech_off(server):
    with server.session(config=AT_ONCE) as client:
        client.append(quiet(1))
        client.through("text")
        client.append(quiet(1))
        client.append(quiet(1), hints={"force_listen": True}, input_id="forced")
        client.append(loud(1), input_id="last")
        assert client.through("listen")[-1]["interrupted"]
        rest = [client.receive()]
        while rest[-1].get("input_id") != "last":
            rest.append(client.receive())
        assert set(kinds(rest)) == {"listen"}
        assert rest[-2]["input_id"] == "forced"


def test_without_speech_a_turn_is_text_and_then_listen(server):
    with server.session(config=AT_ONCE, use_tts=False) as client:
        for _ in range(40):
            client.append(quiet(0.1))
        assert kinds(client.through("listen")) == ["text"] * 4 + ["listen"]


def test_the_pages_prompt_voice_and_pictures_take_effect(server):
    plain, voice, jpeg = first_positions(server), b64(loud(2)), b64(picture())
    assert first_positions(server, system_prompt="Answer in many, many words. " * 5) > plain
    voiced = first_positions(server, ref_audio_base64=voice)
    assert voiced == first_positions(server, voice={"ref_audio": voice}) > plain + 19
    spellings = [
        {"audio": b64(loud(1)), "video_frames": [jpeg, f"data:image/jpeg;base64,{jpeg}"], "max_slice_nums": [1, 1]},
        {"audio_data": {"base64": b64(loud(1))}, "frames": [{"data": jpeg}] * 2},
    ]
    assert [first_positions(server, step) for step in spellings] == [plain + 2 * 66] * 2


def test_the_prompts_length_and_the_pictures_slices_are_reported(server):
    with server.session() as client:
        client.append(loud(1))
        blind = client.receive()["metrics"]
        assert blind["kv_cache_length"] == client.created["prompt_length"] + 1 + 10 + 2  # a unit's sound and marks
        assert "vision_slices" not in blind
        client.append(loud(1), video_frames=[b64(picture())] * 2)
        seen = client.receive()["metrics"]
        assert (seen["vision_slices"], seen["vision_tokens"]) == (2, 128)


def test_a_misspelt_or_misplaced_setting_gets_one_notice(server):
    with server.session(temperature=0.5, config={"top_pp": 0.5, "seed": 1}, unset=None) as client:
        assert client.created["notices"] == [
            "payload.temperature is not a field of session.init, and has no effect; "
            "did you mean payload.config.temperature?",
            "payload.config.top_pp is not a field of session.init, and has no effect; "
            "did you mean payload.config.top_p?",
        ]
        client.append(loud(1), hints={"force_lisen": True})
        assert "did you mean input.force_listen?" in client.receive()["notices"][0]
        client.append(loud(1), hints={"force_lisen": True})
        assert "notices" not in client.receive()
        close(server, client)
    with server.session(mode="turn_based") as client:
        client.append(messages=HELLO, streaming=False, generation={"max_tokens": 2})
        assert "did you mean input.generation.max_new_tokens?" in client.receive()["notices"][0]


def test_a_voice_that_cannot_be_used_is_reported(server):
    with server.session(tts_ref_audio_base64=b64(loud(2))) as client:
        assert "voice" in client.created["notices"][0]


def test_chat_streams_text_and_speech_and_ends_with_done(server):
    system = {
        "role": "system",
        "content": [{"type": "text", "text": "Be brief."}, {"type": "audio", "data": b64(loud(1))}],
    }
    content = [{"type": "image", "data": b64(picture("PNG"))}, {"type": "audio", "data": b64(loud(1))}]
    request = {"messages": [system, {"role": "user", "content": content}], "tts": {"enabled": True}}
    with server.session(mode="turn_based") as client:
        client.append(**request)
        *deltas, done = client.through("response.done")
        assert said(deltas) == done["text"] == CHAT_REPLY
        assert (done["audio"], done["reason"]) == (None, "turn_end")
        assert done["metrics"]["kv_cache_length"] > 64 and done["metrics"]["cost_tts_ms"] > 0

        client.append(**request, streaming=False)
        whole = client.receive()
        streamed = np.concatenate([samples(each["audio"]) for each in deltas if each["kind"] == "audio"])
        assert len(samples(whole["audio"])) == len(streamed)
        assert whole["response_id"] != done["response_id"]

        client.append(messages=HELLO, generation={"max_new_tokens": 2}, tts=None, streaming=None)
        *deltas, done = client.through("response.done")
        assert set(kinds(deltas)) == {"text"}
        assert (done["text"], done["finish_reason"]) == ("That was", "length")

        client.append(messages=HELLO, generation={"max_new_tokens": 32000}, image={"max_slice_nums": []})
        assert client.through("response.done")[-1]["text"] == CHAT_REPLY


def test_chat_takes_a_video(server, shared):
    video = b64((shared / "inputs/video-forms/no-audio-track.mp4").read_bytes())
    with server.session(mode="turn_based") as client:
        content = [{"type": "video", "data": video, "stack_frames": 1}, {"type": "text", "text": "What happens?"}]
        client.append(messages=[{"role": "user", "content": content}], streaming=False, image={"max_slice_nums": 1})
        done = client.receive()
        assert done["text"] == CHAT_REPLY and done["metrics"]["kv_cache_length"] > 2 * 64


@pytest.mark.slow
def test_lite_chats(lite_server):
    with lite_server.session(mode="turn_based") as client:
        messages = [{"role": "user", "content": "What is the capital of Italy?"}]
        client.append(messages=messages, streaming=False, tts={"enabled": True}, generation={"max_new_tokens": 24})
        done = client.receive()
        assert "Rome" in done["text"] and np.abs(samples(done["audio"])).max() > 0.1


@pytest.mark.parametrize(
    ("payload", "fields", "reason"),
    [
        ({"mode": "half"}, None, "mode"),
        ({"config": {"top_p": 2}}, None, "top_p"),
        ({"ref_audio_base64": "***"}, None, "not valid base64"),
        ({"system_prompt": "many words " * 5000}, None, "context"),
        ({"system_prompt": "half a pair: \ud800"}, None, "system_prompt"),
        ({}, {}, "audio is required"),
        ({}, {"audio": ""}, "audio is empty"),
        ({}, {"audio": b64(b"abc")}, "float32"),
        ({}, {"audio": b64(np.full(16000, np.nan, np.float32))}, "NaN"),
        ({}, {"audio": b64(quiet(31))}, "limit of 30 s"),
        ({}, {"audio": b64(quiet(1)), "video_frames": [b64(b"no picture")]}, "video_frames: not a picture"),
        ({}, {"audio": b64(quiet(1)), "video_frames": ["https://pictures.example/a.jpg"]}, "fetches nothing"),
        ({"mode": "turn_based"}, {"audio": b64(quiet(1))}, "messages is required"),
        ({"mode": "turn_based"}, {"messages": []}, "messages"),
        ({"mode": "turn_based"}, {"messages": [{"role": "user", "content": "many words " * 5000}]}, "context"),
        (
            {"mode": "turn_based"},
            {"messages": [{"role": "user", "content": [{"type": "video", "data": b64(b"no video")}]}]},
            "messages.0.content: not audio or video",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_ends_the_session_with_its_reason(server, payload, fields, reason):
    with server.session(**payload) as client:
        if fields is not None:
            client.append(**fields)
        closed = client.created if fields is None else client.receive()
    assert (closed["type"], closed["reason"]) == ("session.closed", "invalid_input")
    assert reason in closed["diagnostic"]["message"]


@pytest.mark.parametrize(
    ("message", "reason"),
    [("{", "invalid_json"), (b"{}", "invalid_json"), ("[]", "unexpected_message_type")],
)
def test_the_first_message_must_be_an_init(server, message, reason):
    with server.connect() as socket:
        socket.send(message)
        assert Client(socket).receive()["reason"] == reason


def speak(turn, text="words", ends=False):
    return Update(Decision(state="speak", text=text, turn=turn, ends_turn=ends), answered_ms=1)


def audio(turn, final=False):
    return Update(Speech(samples=quiet(1), rate=24000, turn=turn, final=final))


LISTEN, PART = Update(Decision(state="listen"), answered_ms=1), Update(Decision(state="listen"))


@pytest.mark.parametrize(
    ("updates", "expected"),
    [
        ([speak(0, ends=True), speak(1), audio(0, True), audio(1)], "text0 audio0 listen0 text1 audio1"),
        ([speak(0, ends=True), LISTEN, speak(1), Update(Interrupted())], "text0 listen0 listen listen"),
        ([speak(0, ""), audio(0, True), speak(0), PART, PART, LISTEN, PART, LISTEN], "audio0 text0 listen0 listen"),
    ],
    ids=["the next turn waits", "an interruption answers every input", "lite's words follow its speech"],
)
def test_the_order_of_deltas(updates, expected):
    order = Order(speech=True)
    deltas = [delta for update in updates for delta in order.add(update)]
    assert " ".join(f"{delta.kind}{'' if delta.turn is None else delta.turn}" for delta in deltas) == expected


def test_with_speech_off_an_input_in_which_no_word_falls_is_answered():
    order = Order(speech=False)
    updates = [speak(0, ""), speak(0), speak(0, "", ends=True)]
    assert [[delta.kind for delta in order.add(update)] for update in updates] == [["text"], ["text"], ["listen"]]


def test_paced_speech_is_whole_and_never_far_ahead_of_a_live_client():
    now = 100.0
    pacer = Pacer(lambda: now)
    sound = np.arange(5 * 24000, dtype=np.float32)
    pacer.put(Update(Speech(samples=sound, rate=24000, turn=0, final=True), ms={"vocoder": 1}))
    sent = []
    for tick in range(90):
        now = 100 + tick / 20
        if tick % 20 == 0:
            pacer.note_input(1)
        sent += iter(pacer.take, None)
        left_s = sum(len(each.event.samples) for each in sent) / 24000 - tick / 20
        assert 0.49 < left_s < 0.71
    assert np.array_equal(np.concatenate([each.event.samples for each in sent]), sound)
    assert [each.event.final for each in sent] == [False] * 24 + [True]
    assert [each.ms for each in sent if each.ms] == [{"vocoder": 1}]


def test_input_ahead_of_real_time_gets_its_speech_ahead_and_an_interruption_drops_the_rest():
    pacer = Pacer(lambda: 100.0)
    pacer.put(Update(Speech(samples=np.zeros(9 * 24000, np.float32), rate=24000, turn=0, final=True)))
    for _ in range(4):
        pacer.note_input(1)
    assert len(list(iter(pacer.take, None))) == 18  # 3.6 s
    pacer.clear()
    assert pacer.take() is None
