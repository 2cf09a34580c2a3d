import asyncio
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from helpers import REPLY, loud, quiet, write_wav
from PIL import Image
from serving import CHAT_REPLY, PATIENCE_S, flag, records, said, until, wavs

from omni_pipeline import Decision, Speech
from omni_pipeline.server.live import Update
from omni_pipeline.server.stream import talk

NO_VOICE = {"voice_clone_prompt": "<|im_start|>system\nBe brief.\n<|audio_start|>"}


def positions(events):
    return events[-2]["kv_cache_length"]


def test_a_duplex_turn_reaches_the_stream_and_the_files(server):
    output = server.init(force_listen_count=1)
    shutil.rmtree(output)
    server.prefill(0)
    decodes = [server.step(cnt, quiet(1), image=cnt == 3) for cnt in range(1, 7)]
    assert [events[-2]["is_listen"] for events in decodes] == [True, False, False, False, False, True]
    assert "".join(map(said, decodes)) == REPLY

    last = until(lambda: flag(output))
    files, made = wavs(output), records(output, "t2w")
    assert files[-1].name == f"wav_{last.strip()}.wav"
    assert [path.name for path in files] == [record["wav"] for record in made]
    assert {record["src_cnt"] for record in made} == {2, 3, 4, 5}
    assert [record["is_final"] for record in made] == [False] * (len(made) - 1) + [True]
    for path, record in zip(files, made, strict=True):
        info = soundfile.info(path)
        assert (info.samplerate, info.channels, info.subtype) == (24000, 1, "PCM_16")
        assert path.stat().st_size == 44 + 2 * record["n_samples"]
        assert int(path.stem[4:]) // 1000 == record["src_cnt"]
        assert record["token2wav_ms"] > 0
    assert [record["src_cnt"] for record in records(output, "tts")] == [2, 3, 4, 5]
    assert [record | {"event": "metrics"} for record in records(output, "chunk")] == [each[-1] for each in decodes]
    assert all(each[-1]["apm_ms"] > 0 and each[-1]["llm_prefill_ms"] > 0 for each in decodes)
    assert (output / "llm_debug/llm_text.txt").read_text().replace("\n", "") == REPLY


def test_the_reported_times_are_all_that_the_stages_spent(server):
    before = {name: server.metric("omni_stage_seconds_total", stage=name, kind="compute") for name in ("apm", "flow")}
    output = server.init(force_listen_count=0)
    for cnt in range(1, 5):
        server.step(cnt, quiet(1))
    until(lambda: flag(output))
    spent = {
        name: server.metric("omni_stage_seconds_total", stage=name, kind="compute") - before[name] for name in before
    }
    encoding_ms = sum(record["apm_ms"] - record["audio_read_ms"] for record in records(output, "chunk"))
    assert encoding_ms == pytest.approx(1000 * spent["apm"], rel=0.05)
    assert sum(record["flow_ms"] for record in records(output, "t2w")) == pytest.approx(1000 * spent["flow"], rel=0.05)


def test_the_judge_gets_every_field_that_it_checks(server, cli):
    output = server.init(force_listen_count=0)
    metrics = [server.step(cnt, quiet(1), image=True)[-1] for cnt in range(1, 5)]
    until(lambda: flag(output))
    for each in metrics:
        assert each["audio_expected"] is each["audio_ok"] is each["vision_expected"] is each["vision_ok"] is True
        assert 0 < each["vision_read_ms"] < each["vpm_ms"] and 0 < each["audio_read_ms"] < each["apm_ms"]
    calls = records(output, "tts")
    assert [(call["generated_audio_tokens"], call["generation_ok"]) for call in calls[1:3]] == [(26, True)] * 2
    assert [record["src_cnt"] for record in records(output, "t2w_dequeue")] == [1, 2, 3, 4]
    cli("analyze", output, "--json", output / "analysis.json")
    judge = json.loads((output / "analysis.json").read_text())["judge"]
    assert judge["invalid"] == {}
    assert judge["unchecked"] == ["WAV_INTEGRITY_MISMATCH", "NEGATIVE_CAUSAL_LATENCY", "INPUT_CHUNK_DROPPED"]


def test_a_picture_that_is_not_used_is_not_reported_as_seen(server):
    server.init(media_type=1)
    metrics = server.step(1, None, image=True)[-1]
    assert (metrics["vision_expected"], metrics["vision_ok"], metrics["media_error"]) == (True, False, True)
    assert not metrics["audio_expected"]


def test_a_second_conversation_repeats_the_first_and_a_seed_changes_it(server):
    def speech(**fields):
        output = server.init(force_listen_count=0, **fields)
        server.step(1, quiet(1))
        return until(lambda: wavs(output))[0].read_bytes()

    assert speech() == speech() != speech(seed=7)


def test_prefill_0_is_the_prompt_only_straight_after_omni_init(server):
    voice = str(write_wav(server.folder / "voice.wav", loud(2)))
    server.init(voice_audio=voice)
    server.ok("prefill", cnt=0, audio_path_prefix=voice)
    assert "send a prefill first" in server.post("decode").text
    with_voice = positions(server.step(1, loud(1)))

    server.init()  # with no voice_audio, prefill 0 brings the voice
    server.ok("prefill", cnt=0, audio_path_prefix=voice)
    assert positions(server.step(1, loud(1))) == with_voice

    server.init(voice_audio=voice)  # another file is the user's first second
    assert server.step(0, loud(1))[-1]["cnt"] == 0

    server.init()
    server.ok("update_session_config", duplex_mode=True)
    assert positions(server.step(0, loud(1))) < with_voice


def test_an_update_with_a_prompt_starts_again_and_one_without_keeps_the_context(server):
    server.init(force_listen_count=0)
    first = positions(server.step(1, loud(1)))
    assert server.ok("update_session_config", force_listen_count=1)["force_listen_count"] == 1
    forced = server.step(2, quiet(1))
    assert forced[-2]["is_listen"] and positions(forced) > first
    assert said(server.step(3, quiet(1)))

    server.ok("update_session_config", **NO_VOICE)
    short = positions(server.step(0, loud(1)))
    server.ok("update_session_config", voice_clone_prompt=NO_VOICE["voice_clone_prompt"].replace("Be", "Be very"))
    assert positions(server.step(0, loud(1))) > short
    server.ok("reset")
    assert short < positions(server.step(0, loud(1))) < positions(server.step(1, loud(1)))


def test_prefills_join_into_one_unit_with_the_first_number(server):
    server.init()
    start = positions(server.step(1, loud(1)))
    one = positions(server.step(2, loud(1), image=True))
    server.prefill(3, loud(1), image=True)
    server.prefill(4, image=True)
    events = server.decode()
    assert events[-1]["cnt"] == 3
    assert positions(events) - one == one - start + 66
    assert server.step(4, loud(0.1))[-1]["cnt"] == 4


def test_the_cap_on_a_units_tokens_takes_effect(server):
    server.init(force_listen_count=0, max_new_speak_tokens_per_chunk=3)
    assert said(server.step(1, quiet(1))) == "Hello"


def test_break_ends_the_turn_and_writes_the_flag(server):
    output = server.init(force_listen_count=0)
    assert said(server.step(1, quiet(1)))
    server.ok("break")
    assert flag(output)
    before = wavs(output)
    assert server.step(2, quiet(1))[-2]["is_listen"]
    until(lambda: not server.metric("omni_queue_items"))
    assert wavs(output) == before


def test_the_judges_closing_break_waits_for_speech_only_while_some_is_owed(monkeypatch):
    monkeypatch.setattr(talk, "_LAST_SPEECH_S", PATIENCE_S)

    async def scene():
        events, written = asyncio.Queue(), []

        async def updates():
            while event := await events.get():
                yield Update(event)

        async def passed(*some):
            for event in some:
                events.put_nowait(event)
            while written[-1:] != [some[-1]]:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.05)

        conversation = talk.Talk(SimpleNamespace(updates=updates, close=lambda: events.put_nowait(None)), None)
        monkeypatch.setattr(conversation, "_write", lambda update, _: written.append(update.event))
        await conversation.let_speech_finish()
        await passed(Decision(frame=1, state="speak", ends_turn=True))
        waiting = asyncio.create_task(conversation.let_speech_finish())
        await passed(Speech(frame=1, samples=None, rate=24000, turn=0, final=False))
        assert not waiting.done()
        await passed(Speech(frame=1, samples=None, rate=24000, turn=0, final=True))
        async with asyncio.timeout(PATIENCE_S / 2):
            await waiting
        await conversation.close()

    asyncio.run(scene())


def test_chat_rounds_keep_their_history_and_have_a_folder_each(server):
    output = server.init(duplex_mode=False)
    server.ok("update_session_config", duplex_mode=False)
    lengths = []
    for index in range(2):
        folder = output / f"round_{index:03d}"
        server.prefill(0, text="What is this?")
        server.prefill(0, loud(1), image=True, max_slice_nums=1)
        assert not folder.exists()
        events = server.decode(round_idx=index, length_penalty=1.1)
        assert (folder / "tts_wav").is_dir()
        assert said(events) == CHAT_REPLY and events[-2]["stop"]
        lengths.append(positions(events))
        assert until(lambda: flag(folder)).strip() == wavs(folder)[-1].stem[4:]  # noqa: B023
        assert wavs(folder)[0].name == f"wav_{1000 * index}.wav"
    server.prefill(0, text="Again")
    assert "round_idx should be above 1" in server.post("decode", round_idx=1).text
    assert server.ok("decode", stream=False)["content"] == CHAT_REPLY
    assert lengths[1] > lengths[0] + 64


def test_a_round_without_speech_still_gets_its_flag(server):
    output = server.init(duplex_mode=False, use_tts=False)
    server.prefill(0, text="Hello")
    assert said(server.decode(round_idx=0)) == CHAT_REPLY
    until(lambda: flag(output / "round_000"))
    assert not wavs(output / "round_000")


def test_the_client_is_told_what_is_not_used(server):
    voice = "assets/ref_audio/ref_en_dlc_1.wav"  # as Comni names it, relative to a folder that is not ours
    reply = server.ok("omni_init", media_type=1, duplex_mode=True, voice_audio=voice)
    assert not reply["voice_audio_used"] and voice in reply["notices"][0]
    assert "pictures are not used" in server.prefill(1, loud(1), image=True)["notices"][0]
    assert "notices" not in server.prefill(2, image=True)


@pytest.mark.parametrize(
    ("route", "body", "reason"),
    [
        ("omni_init", {}, "media_type is required"),
        ("omni_init", {"media_type": "2"}, "media_type"),
        ("omni_init", {"media_type": 2, "temperature": -1}, "temperature"),
        ("omni_init", {"media_type": 2, "voice_audio": "absent.wav"}, "no such file"),
        ("omni_init", {"media_type": 2, "output_dir": "text.wav/below"}, "cannot write"),
        ("update_session_config", {"listen_prob_scale": "high"}, "listen_prob_scale"),
        ("prefill", {"cnt": 2}, "audio_path_prefix is required"),
        ("prefill", {"cnt": 1, "audio_path_prefix": ""}, "cnt should be above 1"),
        ("prefill", {"cnt": 2, "audio_path_prefix": "absent.wav"}, "no such file"),
        ("prefill", {"cnt": 2, "audio_path_prefix": "text.wav"}, "not audio"),
        ("prefill", {"cnt": 2, "audio_path_prefix": "temp"}, "not a regular file"),
        ("prefill", {"cnt": 2, "audio_path_prefix": "a\0b"}, "not a path"),
        ("prefill", {"cnt": 2, "audio_path_prefix": "long.wav"}, "limit of 30 s"),
        ("prefill", {"cnt": 2, "audio_path_prefix": "", "img_path_prefix": "text.wav"}, "not a picture"),
        ("decode", {}, "send a prefill first"),
        ("decode", [], "JSON object"),
    ],
)
def test_a_bad_request_gets_its_reason_and_costs_nothing(server, route, body, reason):
    (server.folder / "text.wav").write_text("words, not sound")
    write_wav(server.folder / "long.wav", quiet(31))
    server.init()
    before = positions(server.step(1, loud(1)))
    reply = server.http.post(f"/v1/stream/{route}", json=body)
    assert reply.status_code == 400
    assert reason in reply.json()["error"]["message"]
    assert positions(server.step(2, loud(1))) > before


@pytest.mark.slow
def test_lite_answers_through_the_files(lite_server):
    from omni_pipeline.commands.duplex import SAMPLE
    from omni_pipeline.media.recording import Recording

    output, text = lite_server.init(), ""
    seconds = [frame.sound for frame in Recording(SAMPLE)] + [quiet(1)] * 2
    for cnt, sound in enumerate(seconds, 1):
        text += said(lite_server.step(cnt, sound, image=True))
    until(lambda: flag(output))
    speech = np.concatenate([soundfile.read(path)[0] for path in wavs(output)])
    for cnt in range(100, 102 + len(speech) // 24000):
        text += said(lite_server.step(cnt, quiet(1)))
    assert "Paris" in text
    assert [path.name for path in wavs(output)] == [record["wav"] for record in records(output, "t2w")]
    assert np.abs(speech).max() > 0.1


@pytest.mark.parametrize("duplex", [True, False])
def test_a_prefill_that_can_never_fit_is_refused_and_the_conversation_goes_on(server, duplex):
    server.init(duplex_mode=duplex, use_tts=False, force_listen_count=0)
    server.prefill(1, quiet(1))
    reply = server.post("prefill", cnt=2, audio_path_prefix="", text="x " * 2500)
    assert (reply.status_code, ("4096 characters" if duplex else "raise -c") in reply.text) == (400, True)
    reply = server.post("prefill", cnt=2, audio_path_prefix="", text="x " * 2048)
    assert (reply.status_code, "raise -c" in reply.text) == (400, True)
    assert said(server.decode()).startswith("Hello" if duplex else CHAT_REPLY)


@pytest.mark.slow
def test_a_prefill_is_refused_exactly_where_its_decode_would_fail(server):
    server.init(use_tts=False)
    big = server.folder / "temp/big.png"
    Image.new("RGB", (1344, 1344)).save(big)
    sliced = {"cnt": 1, "audio_path_prefix": "", "img_path_prefix": str(big), "max_slice_nums": 9}
    assert [server.post("prefill", **sliced).status_code for _ in range(7)] == [200] * 6 + [400]  # 660 positions each
    server.ok("reset")
    for size in (2048, 1024, 512, 256, 128, 64, 32, 16, 8, 4, 2, 1):
        server.post("prefill", cnt=1, audio_path_prefix="", text="~" * size)
    assert "raise -c" in server.post("decode", max_new_speak_tokens_per_chunk=21).text
    assert 4096 - 32 < server.decode()[-2]["kv_cache_length"] <= 4096


@pytest.mark.slow
def test_text_that_lite_cannot_take_is_refused_at_its_prefill(lite_server):
    lite_server.init(media_type=1)
    assert "does not support typing" in lite_server.post("prefill", cnt=1, audio_path_prefix="", text="Hi").text
    assert lite_server.step(1, quiet(1))[0]["is_listen"]
