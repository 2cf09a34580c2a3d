"""The final judge's checks and its score, on made-up sessions."""

import json

import pytest
from reports import analyze, as_lines, changed, own_report, save


def session(states="..SSSSS.", tts_ms=200):
    """The judge's folder for one input. Frames 4 to 6 are the core; `timing.NAME` is in stage_timing.jsonl."""
    timing = {"chunk": {}, "tts": {}, "t2w_dequeue": {}, "t2w": {}}
    log = {"chunk": {}, "wav": {}}
    for cnt, state in enumerate(states, 1):
        media = dict.fromkeys(("audio_expected", "audio_ok", "vision_expected", "vision_ok"), True)
        chunk = {"cnt": cnt, "apm_ms": 50, "llm_prefill_ms": 50, "cost_llm_ms": 100, **media}
        timing["chunk"][cnt] = dict(chunk)
        mode = "SPEAK" if state == "S" else "LISTEN"
        log["chunk"][cnt] = chunk | {"stage_cnt": cnt, "chunk_idx": cnt - 1, "mode": mode, "t_recv_ms": 1000 * cnt}
        if state == "S":
            name, final = f"wav_{cnt}000.wav", states[cnt : cnt + 1] != "S"
            timing["tts"][cnt] = {"src_cnt": cnt, "tts_ms": tts_ms, "generated_audio_tokens": 26, "generation_ok": True}
            timing["t2w_dequeue"][cnt] = {"src_cnt": cnt, "distinct_src_cnt": 1, "oldest_wait_ms": 1}
            timing["t2w"][cnt] = {"src_cnt": cnt, "wav": name, "is_final": final, "token2wav_ms": 200}
            timing["t2w"][cnt] |= {"duration_ms": 1000, "n_samples": 24000, "sample_rate": 24000}
            log["wav"][cnt] = {"file": name, "src_cnt": cnt, "t_poll_ms": 1000 * cnt + 700}
    return {"timing": timing, "log": log, "meta": {"send_interval_s": 1.0, "input_dropped_count": 0}}


def write(folder, files):
    for part, name in (("timing", "stage_timing.jsonl"), ("log", "e2e_timing.jsonl")):
        records = [{"event": event} | each for event, rows in files[part].items() for each in rows.values() if each]
        save(folder / name, as_lines(records))
    save(folder / "meta.json", files["meta"])
    return folder


@pytest.fixture
def judged(cli, tmp_path):
    def run(*words):
        code, text, errors = cli("analyze", *words, "--json", tmp_path / "result.json")
        assert not errors
        return code, text, json.loads((tmp_path / "result.json").read_text())

    return run


def test_a_sound_session_passes_every_check(judged, tmp_path):
    code, text, result = judged(write(tmp_path / "s", session()), "--strict")
    assert (code, result["judge"]) == (0, {"eligible": True, "invalid": {}, "late": {}, "unchecked": []})
    assert "fails none of the judge's checks" in text


SECOND_WAV = {"src_cnt": 5, "duration_ms": 40, "n_samples": 960, "sample_rate": 24000}
FAULTS = [
    ({"meta.input_dropped_count": 2}, {"INPUT_CHUNK_DROPPED": []}),
    ({"log.chunk.5.dropped_before": 1}, {"INPUT_CHUNK_DROPPED": []}),
    ({"log.chunk.2.stage_cnt": None}, {"SRC_CNT_MISSING": [2]}),
    ({"timing.tts.3.src_cnt": None}, {"SRC_CNT_MISSING": []}),
    ({"log.chunk.2.stage_cnt": 1}, {"SRC_CNT_MISMATCH": [2]}),
    ({"timing.tts.3.src_cnt": 40}, {"SRC_CNT_NOT_FOUND": [40]}),
    ({"log.wav.7": None}, {"WAV_INTEGRITY_MISMATCH": []}),
    ({"timing.t2w.7.wav": "wav_6000.wav", "log.wav.7": None}, {"DUPLICATE_WAV_ID": []}),
    ({"log.chunk.1.audio_ok": False}, {"MEDIA_AUDIO_MISSING": [1]}),
    ({"log.chunk.1.vision_ok": None}, {"MEDIA_VISION_MISSING": [1]}),
    ({"log.chunk.8.mode": "SPEAK"}, {"SPEAK_NO_WAV": [8]}),
    ({"log.chunk.5.mode": "IDLE"}, {"CORE_MODE_NOT_SPEAK": [5]}),
    ({"log.chunk.5": None}, {"SRC_CNT_NOT_FOUND": [5], "CORE_MODE_NOT_SPEAK": [5], "CORE_CHUNK_COUNT_NOT_ONE": [5]}),
    ({"timing.tts.5": None}, {"CORE_TTS_COUNT_NOT_ONE": [5]}),
    ({"timing.t2w.99": SECOND_WAV}, {"CORE_WAV_COUNT_NOT_ONE": [5], "CORE_WAV_NOT_24000_SAMPLES": [5]}),
    ({"timing.t2w.4.sample_rate": 16000}, {"CORE_WAV_NOT_24000_HZ": [4]}),
    ({"timing.tts.4.generated_audio_tokens": 25}, {"TTS_NONFINAL_TOKEN_COUNT_NOT_26": [4]}),
    ({"timing.tts.4.generation_ok": False}, {"TTS_GENERATION_FAILED": [4]}),
    ({"timing.t2w_dequeue.3.distinct_src_cnt": 2}, {"T2W_MIXED_SRC_BATCH": [3]}),
    ({"log.wav.4.t_poll_ms": 3994}, {"NEGATIVE_CAUSAL_LATENCY": [4]}),
    ({"timing.t2w_dequeue.3.cross_src_backlog": True}, {"T2W_CROSS_SRC_QUEUE_BACKLOG": [3]}),
    ({"timing.t2w_dequeue.7.oldest_wait_ms": 1000}, {"T2W_QUEUE_DEADLINE_MISS": [7]}),
    # A turn's first and last frames may be of any size.
    ({"timing.tts.3.generated_audio_tokens": 4, "timing.t2w.7.n_samples": 5}, {}),
    ({"log.wav.4.t_poll_ms": 3995, "timing.t2w_dequeue.7.oldest_wait_ms": 999}, {}),
    ({"log.wav.99": {"src_cnt": 7, "t_poll_ms": 0}}, {}),  # only a frame's first WAV is timed
    ({"log.chunk.1.vision_expected": False, "log.chunk.1.vision_ok": False}, {}),
]


@pytest.mark.parametrize(("edits", "faults"), FAULTS, ids=lambda value: next(iter(value), "none"))
def test_strict_fails_where_the_judge_would_void_the_run(judged, tmp_path, edits, faults):
    code, text, result = judged(write(tmp_path / "s", changed(session(), edits)), "--strict")
    late = {check: frames for check, frames in faults.items() if "QUEUE" in check}
    assert (result["judge"]["late"], result["judge"]["invalid"] | late) == (late, faults)
    assert (code, result["judge"]["eligible"]) == ((4, False) if faults else (0, True))
    assert all(check in text for check in faults)


def test_the_deadline_is_the_judges_interval_and_a_slow_one_is_a_warning(judged, tmp_path):
    slow = changed(session(), {"meta.send_interval_s": 9, "timing.t2w_dequeue.4.oldest_wait_ms": 3300})
    result = judged(write(tmp_path / "s", slow))[2]
    assert result["judge"]["eligible"]
    assert [each["code"] for each in result["warnings"]] == ["slow_pace"]


def test_stage_timings_alone_are_checked_as_far_as_they_go(judged, tmp_path):
    folder = write(tmp_path / "s", changed(session(), {"timing.t2w.3": None, "timing.t2w_dequeue": {}}))
    (folder / "e2e_timing.jsonl").unlink()
    _, text, result = judged(folder)
    assert result["judge"]["invalid"] == {"SPEAK_NO_WAV": [3]}
    assert {"INPUT_CHUNK_DROPPED", "T2W_QUEUE_DEADLINE_MISS"} <= set(result["judge"]["unchecked"])
    assert "cannot settle" in text


def test_a_damaged_log_is_not_taken_for_a_clean_one(refused, tmp_path):
    folder = write(tmp_path / "s", session())
    assert "is an input" in refused("analyze", folder, "--json", folder / "meta.json")
    assert "name its folder" in refused("analyze", folder / "e2e_timing.jsonl")
    save(folder / "e2e_timing.jsonl", "{oops\n" + (folder / "e2e_timing.jsonl").read_text())
    assert "e2e_timing.jsonl beside it is damaged" in refused("analyze", folder)


def test_a_report_of_duplex_is_held_to_26_codes_only_if_it_was_to_draw_them(cli, tmp_path):
    report = own_report()
    for record in report["stage_timing"]:
        record |= {"generated_audio_tokens": 25} if record["event"] == "tts" else {}
    code, _, result = analyze(cli, tmp_path, report, "--strict")
    assert (code, "no_spare_code" in [note["code"] for note in result["notes"]]) == (0, True)
    assert "TTS_NONFINAL_TOKEN_COUNT_NOT_26" in result["judge"]["unchecked"]
    changed(report, {"omni_pipeline.settings.sampling": {"spare_code": True}})
    assert analyze(cli, tmp_path, report)[2]["judge"]["invalid"] == {"TTS_NONFINAL_TOKEN_COUNT_NOT_26": [5, 6]}
    assert analyze(cli, tmp_path, changed(report, {"meta.stream_interval_ms": 0}))[2]["judge"] is None


def test_inputs_are_pooled_by_their_own_core_frames(judged, tmp_path):
    cut_off = changed(session("..SSS", tts_ms=600), {"timing.t2w.5.is_final": False})  # so it has no last frame
    inputs = [session(), cut_off, session("..SS.", tts_ms=9000)]
    folders = [write(tmp_path / "sessions" / str(index), files) for index, files in enumerate(inputs)]
    for words in (folders, [tmp_path / "sessions"], [*folders[:2], "--pool"]):
        code, text, result = judged(*words, "--min-core-frames", 5, "--strict", "--html", tmp_path / "page.html")
        assert (code, result["core_frames"], result["score"]) == (0, 5, (3 * 600 + 2 * 1000) / 5000)
        assert "Score: 0.7600" in text
    assert judged(*folders, "--min-core-frames", 5, "--max-rtf", 0.75, "--lang", "zh")[0] == 4
    assert judged(*folders, "--min-core-frames", 5, "--max-rtf", 0.77)[0] == 0


def test_one_void_input_or_too_few_frames_leave_no_score(judged, refused, tmp_path):
    good = write(tmp_path / "good", session())
    late = write(tmp_path / "late", changed(session(), {"timing.t2w_dequeue.4.cross_src_backlog": True}))
    for words, obstacle in (([good], "too_few_core_frames"), ([good, late, "--min-core-frames", 3], "void_inputs")):
        code, text, result = judged(*words, "--pool", "--strict")
        assert (code, result["score"], result["pooled_rtf"]) == (4, None, 0.6)
        assert [each["code"] for each in result["obstacles"]] == [obstacle]
        assert "No score" in text
        assert judged(*words, "--pool", "--max-rtf", 9)[0] == 4
    assert "named twice" in refused("analyze", good, late, good)
    assert "unlike" in refused("analyze", good, save(tmp_path / "own.json", own_report()), "--pool")
