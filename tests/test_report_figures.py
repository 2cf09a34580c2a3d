import argparse
import json
import shlex

import pytest
from reports import analyze, as_lines, changed, own_report, peer_report, save

from omni_pipeline import Settings
from omni_pipeline.commands.options import add_settings, read_settings
from omni_pipeline.perf.summary import summary_lines
from omni_pipeline.recorder import host

STATES = "...SSSS.."
FLOW, LLM, TTS = (f"omni_pipeline.stages.{name}" for name in ("flow", "llm", "tts"))


def codes(result):
    return [warning["code"] for warning in result["warnings"]]


def test_a_healthy_run_has_every_figure_and_no_warning(cli, tmp_path):
    peaks = {"omni_pipeline.device_peaks": {"npu:0": {"aicore_percent": 87}}}
    code, text, result = analyze(cli, tmp_path, changed(own_report(), peaks), "--strict")
    assert (code, result["verdict"], result["warnings"]) == (0, "pass", [])
    assert result["stage_rtf"] == {"encode": 0.05, "llm_prefill": 0.05, "llm_decode": 0.1, "tts": 0.2, "token2wav": 0.2}
    assert result["compute_rtf"] == (9 * 200 + 4 * 400) / 4000
    assert [result["stages"]["tts"][key] for key in ("compute_ms", "wait_ms", "blocked_ms", "load")] == [800, 4, 0, 0.2]
    assert result["frames"] == {"expected": 9, "done": 9, "failed": 0, "dropped": 0}
    assert result["first_audio"] == {"turns": 1, "p50_ms": 605, "p95_ms": 605}
    assert all(fact in text for fact in ("aicore_percent 87", "omni_pipeline 0.1.0", " 42\n", " cpu\n"))
    assert text.splitlines()[-2:] == [
        "  It keeps up. The busiest stage, tts, takes 0.20 of real time.",
        "  For more headroom: --set stages.tts.threads=8 (tts leaves CPUs unused)",
    ]


def test_engines_ten_times_apart_are_told_apart(cli, tmp_path):
    costs = {"apm": 10, "llm": 50, "tts": 10, "flow": 10, "vocoder": 10}
    fast, slow = (
        analyze(cli, tmp_path, own_report("..." + "S" * 30, **{name: ms * times for name, ms in costs.items()}))[2]
        for times in (1, 10)
    )
    assert [round(run["e2e_rtf"], 2) for run in (fast, slow)] == [0.97, 1.0]
    assert [run["pooled_rtf"] for run in (fast, slow)] == [0.09, 0.9]


def holed():
    times = {f"audio_chunks.{n}.t_complete_ms": 3000 + ms for n, ms in enumerate((600, 3400, 3500, 3600))}
    return changed(peer_report(STATES), times)


def test_a_hole_in_mid_sentence_keeps_upstreams_pass_and_fails_strict(cli, tmp_path):
    code, _, result = analyze(cli, tmp_path, holed())
    assert (code, result["verdict"], codes(result)) == (0, "pass", ["playback_gap"])
    assert result["playback"] == {"gaps": 1, "total_gap_ms": 1800, "longest_gap_ms": 1800, "buffer_ms": 1800}
    code, _, result = analyze(cli, tmp_path, holed(), "--strict")
    assert (code, result["exit_code"]) == (4, 0)


def test_the_buffer_is_the_least_that_avoids_every_gap(cli, tmp_path):
    late = {"audio_chunks.1.t_complete_ms": 4900, "audio_chunks.3.t_complete_ms": 7100}
    playback = analyze(cli, tmp_path, changed(peer_report(STATES), late))[2]["playback"]
    assert playback == {"gaps": 2, "total_gap_ms": 500, "longest_gap_ms": 300, "buffer_ms": 500}


def test_turns_that_upstream_joins_or_mismatches_keep_their_own_first_audio(cli, tmp_path):
    result = analyze(cli, tmp_path, peer_report("...SSiiSS."))[2]
    assert (result["matched_turns"], result["first_audio"]["turns"]) == (1, 2)
    result = analyze(cli, tmp_path, own_report("...S.S.", flow=2100))[2]
    assert (result["first_audio_p50_ms"], result["first_audio"]["p50_ms"]) == (585, 2585)


def each(array, key, value, indices):
    return {f"{array}.{index}.{key}": value for index in indices}


def timings(old, new):
    return as_lines(own_report()["stage_timing"]).replace(old, new)


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (peer_report("......"), "never_speaks"),
        (peer_report("...iii"), "never_speaks"),
        (as_lines(own_report("....")["stage_timing"]), "never_speaks"),
        (peer_report("...SSSSSS"), "never_listens"),
        (changed(peer_report(STATES), each("audio_chunks", "duration_s", 4, range(4))), "talks_too_much"),
        (changed(peer_report(STATES), {"meta.stream_interval_ms": 4000}), "slow_pace"),
        (changed(peer_report(STATES), {"audio_chunks": []}), "turn_without_audio"),
        (changed(own_report(), {"audio_chunks": [], "interruptions": [{"t_ms": 3300}]}), ""),
        (changed(own_report(), each("audio_chunks", "rms", 0, range(4))), "silent_audio"),
        (changed(peer_report(STATES), each("frames", "text", "? ? ? ? ?", range(3, 7))), "stuck_output"),
        (changed(peer_report("...SSSSSS."), each("frames", "text", "and then", range(3, 9))), "stuck_output"),
        (changed(own_report("...SSSSSS."), each("audio_chunks", "rms", 0.5, range(6))), "stuck_output"),
        (changed(peer_report(STATES), {"frames.1.ok": False}), "failed_frames"),
        (changed(own_report(), {"omni_pipeline.frames_expected": 36}), "dropped_frames"),
        (changed(own_report(), {"omni_pipeline.status": "interrupted"}), "ended_early"),
        (timings('"tts_ms": 200', '"tts_ms": 0'), "untimed_stages"),
        (timings('"chunk", "cnt": 5', '"other", "cnt": 5'), "dropped_frames untimed_frames judge_invalid"),
        (timings('"t2w", "src_cnt": 5', '"t2w", "other": 5'), "misattributed_audio judge_invalid"),
        (timings('"tts", "src_cnt": 5', '"tts", src_cnt: 5'), "unreadable_lines judge_invalid"),
        (timings("", "") * 2, "repeated_frames judge_invalid"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
@pytest.mark.parametrize("language", ["en", "zh"])
def test_a_flattering_run_is_warned_of(cli, tmp_path, report, expected, language):
    _, text, result = analyze(cli, tmp_path, report, "--lang", language)
    assert codes(result) == expected.split()
    assert all(warning["text"] in text for warning in result["warnings"])


def test_a_run_that_died_counts_its_frames(cli, tmp_path):
    death = {"status": "failed", "error": "the llm stage failed", "frames_expected": 36, "frames_pushed": 11}
    _, text, result = analyze(cli, tmp_path, changed(own_report(), {f"omni_pipeline.{k}": v for k, v in death.items()}))
    assert result["frames"] == {"expected": 36, "done": 9, "failed": 1, "dropped": 26}
    assert "the llm stage failed" in text
    assert analyze(cli, tmp_path, peer_report(STATES), "--frames", 36)[2]["frames"]["dropped"] == 27


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--max-rtf", 0.6), ("--max-decision-ms", 202), ("--max-first-audio-ms", 605), ("--max-gap-ms", 9)],
)
def test_a_limit_fails_the_job_above_its_figure_and_when_there_is_none(cli, refused, tmp_path, flag, value):
    report = changed(own_report(), {"audio_chunks.1.t_complete_ms": 4614})
    assert analyze(cli, tmp_path, report, flag, value * 1.001)[0] == 0
    code, text, _ = analyze(cli, tmp_path, report, flag, value * 0.999)
    assert code == 4
    assert f"FAILED {flag}" in text
    assert analyze(cli, tmp_path, peer_report(""), flag, 1e9)[0] == 4
    assert "0 or more" in refused("analyze", tmp_path / "report.json", flag, "nan")


def test_the_interval_flag_moves_upstreams_bound(cli, tmp_path):
    assert [analyze(cli, tmp_path, peer_report(STATES), "--interval-ms", ms)[0] for ms in (600, 601, 0)] == [2, 0, 0]


def blocked(report):
    report["spans"].append(["llm", "blocked", 4, 3202, 3900, ""])
    return report


@pytest.mark.parametrize(
    ("report", "stage", "setting"),
    [
        (blocked(changed(own_report(), {f"{TTS}.queue": 1})), "tts", "stages.tts.queue=16"),
        (blocked(own_report()), "tts", "stages.tts.threads=8"),
        (changed(own_report(flow=900), {f"{FLOW}.cpus": [0, 1]}), "flow", "stages.flow.threads=2"),
        (changed(own_report(flow=900), {f"{LLM}.device": "npu:0"}), "flow", "stages.flow.device=npu:0"),
        (changed(own_report(flow=900), {"omni_pipeline.unused_card": "npu"}), "flow", "stages.flow.device=npu"),
        (changed(own_report(flow=900), {f"{FLOW}.threads": 8}), "flow", "omni-pipeline tune"),
        (changed(own_report(flow=900), {"omni_pipeline.host.cpu_quota": 4}), "flow", "omni-pipeline tune"),
        (own_report(flow=1500, tts=1200), "flow", "omni-pipeline tune"),
        (changed(own_report(vpm=1100), {"omni_pipeline.host.cpus": 4}), "vpm", "vision=false"),
        (changed(own_report(llm=900), {f"{LLM}.device": "npu:0"}), "llm", "flash_attention=true"),
        (
            changed(own_report(llm=900), {f"{LLM}.device": "cuda:0", "omni_pipeline.settings.gpu_layers": 20}),
            "llm",
            "gpu_layers=-1",
        ),
        (changed(own_report(llm=900), {f"{LLM}.threads": 8}), "llm", "llm_quant=int8"),
        (
            changed(own_report(llm=900), {f"{LLM}.device": "cuda:0", "omni_pipeline.settings.backend": "torch"}),
            "llm",
            "omni-pipeline tune",
        ),
        (
            changed(own_report(llm=900), {f"{LLM}.threads": 8, "omni_pipeline.settings.stages.llm.backend": "torch"}),
            "llm",
            "omni-pipeline tune",
        ),
        (as_lines(own_report(flow=1000)["stage_timing"]), "token2wav", "OMNI_T2W_THREADS"),
        (timings('"llm_prefill_ms": 50', '"llm_prefill_ms": 950'), "llm", "-ngl 99"),
        (peer_report(STATES, decision_ms=1100, speech_ms=1200), "decision", "-ngl 99"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_the_advice_follows_the_bottleneck(cli, tmp_path, report, stage, setting):
    result = analyze(cli, tmp_path, report)[2]
    assert (result["bottleneck"]["stage"], result["try_next"]["setting"]) == (stage, setting)
    if "=" in setting:  # pasted, the flag sets just that
        parser = argparse.ArgumentParser()
        add_settings(parser)
        pasted = read_settings(parser.parse_args(shlex.split(result["try_next"]["flag"])))
        assert pasted == Settings().changed(dict([setting.split("=")]))


@pytest.mark.parametrize("busiest", ["vpm", "llm", "flow"])
@pytest.mark.parametrize(
    ("language", "lines"),
    [("en", ["Conclusion", "It keeps up", "Nothing needs changing."]), ("zh", ["结论", "跟得上实时", "无需调整。"])],
)
def test_a_healthy_run_on_a_host_with_no_card_needs_nothing(cli, tmp_path, busiest, language, lines):
    report = changed(own_report(**{busiest: 300}), {"omni_pipeline.host.cpus": 4})
    _, text, result = analyze(cli, tmp_path, report, "--lang", language)
    assert all(map(str.startswith, map(str.strip, text.splitlines()[-3:]), lines))
    assert result["bottleneck"] == {"stage": busiest, "load": 0.3, "pace": "keeps_up"}
    assert result["try_next"]["flag"] == ""


@pytest.mark.parametrize(
    ("report", "pace"),
    [
        (own_report(flow=1000), "behind"),
        (own_report(flow=600), "late"),
        (holed(), "late"),
        (changed(own_report(), {"omni_pipeline.pictures_dropped": 2}), "late"),
        (changed(own_report(), {"meta.stream_interval_ms": 200}), "keeps_up"),
        (own_report("....."), "only_listens"),
        (peer_report(""), "unknown"),
    ],
)
def test_only_a_run_that_keeps_up_is_said_to(cli, tmp_path, report, pace):
    _, text, result = analyze(cli, tmp_path, report)
    assert (result["bottleneck"]["pace"], "It keeps up" in text) == (pace, pace == "keeps_up")


def test_the_advice_names_a_card_only_if_the_host_has_one(cli, tiny, question, tmp_path, monkeypatch):
    words = ("duplex", "-m", tiny, "--input", question, "--stream-interval", 0, "--no-tts", "--device", "cpu")
    for fitted in ("npu", None):
        monkeypatch.setattr(host, "is_fitted", lambda kind, fitted=fitted: kind == fitted)
        assert cli(*words, "-o", tmp_path / "run")[0] == 0
        assert ("device=npu" in cli("analyze", tmp_path / "run")[1]) == bool(fitted)


def test_lite_does_not_fall_behind_by_listening_for_long(cli, tmp_path):
    report = changed(own_report("." * 99 + "S", llm=0), {"omni_pipeline.engine": "lite"})
    result = analyze(cli, tmp_path, report)[2]
    assert (result["stages"]["apm"]["load"], result["stage_rtf"]["apm"]) == (0.05, 5)


def test_a_failed_check_stands_beside_its_verdict(cli, tmp_path):
    code, text, _ = analyze(cli, tmp_path, own_report(flow=600), "--html", tmp_path / "page.html")
    assert (code, text.splitlines()[-3].strip()) == (
        2,
        "llama.cpp-omni's verdict is FAIL: first audio P95 1085 ms is not under 1000 ms.",
    )
    assert '<b class="fail">FAIL</b>first audio<' in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(("language", "excuse"), [("en", "does not apply to unpaced"), ("zh", "不适用于未按节拍")])
def test_an_unpaced_run_keeps_its_verdict_and_headlines_no_latency(cli, tmp_path, language, excuse):
    report = changed(own_report(flow=600), {"meta.stream_interval_ms": 0})
    code, text, result = analyze(cli, tmp_path, report, "--html", tmp_path / "page.html", "--lang", language)
    page = (tmp_path / "page.html").read_text()
    assert (code, result["verdict"], result["bottleneck"]["pace"]) == (2, "fail", "keeps_up")
    assert excuse in text.splitlines()[-3]
    assert 'class="fail"' not in page
    assert "P50 ms" not in page
    assert not any("first audio" in line for line in summary_lines(tmp_path / "report.json"))


def test_no_latency_is_shown_as_negative(cli, tmp_path):
    _, text, result = analyze(cli, tmp_path, peer_report(STATES, decision_ms=700, speech_ms=600))
    assert result["decision_to_audio_p50_ms"] == -100  # upstream's figure
    assert "-100" not in text
    _, text, result = analyze(cli, tmp_path, changed(own_report(), {"audio_chunks.0.t_complete_ms": 2900}))
    assert (result["first_audio"]["turns"], "-100" in text) == (0, False)


@pytest.mark.parametrize(("language", "mark"), [("en", "cut off"), ("zh", "打断")])
def test_a_reply_that_was_cut_off_counts_as_far_as_it_was_heard(cli, tmp_path, language, mark):
    cut = {"interruptions": [{"t_ms": 5005, "turn": 0, "heard_s": 1.4}], "audio_chunks.3.t_complete_ms": 7900}
    report = changed(own_report("...SSSS..SS."), cut)
    _, text, result = analyze(cli, tmp_path, report, "--html", tmp_path / "page.html", "--lang", language)
    assert result["speech"] == {"made_s": 6, "heard_s": 3.4, "cut_turns": 1}
    assert (result["playback"]["gaps"], result["warnings"]) == (0, [])
    (row,) = (line for line in text.splitlines() if "word3" in line)
    assert (row.split()[1], mark in row) == ("1.40", True)
    assert f"<title>{mark}</title>" in (tmp_path / "page.html").read_text()
    assert summary_lines(tmp_path / "report.json")[-2:] == [
        "1 reply was cut off, so 2.6 s that had been made went unheard",
        "no playback gaps in 3.4 s of speech",
    ]


def test_lite_counts_first_audio_from_its_decision_and_has_no_pooled_rtf(cli, tmp_path):
    report = changed(own_report(), {"omni_pipeline.engine": "lite"})
    result = analyze(cli, tmp_path, report)[2]
    assert (result["pooled_rtf"], result["first_audio"]["p50_ms"]) == (None, 403)
    assert sum(result["stage_rtf"].values()) == pytest.approx(result["compute_rtf"])
    assert summary_lines(tmp_path / "report.json") == [
        "compute RTF 0.85 (apm 0.11, llm 0.34, tts 0.20, flow 0.12, vocoder 0.08)",
        "first audio 403 ms after the end-of-turn decision",
        "no playback gaps in 4.0 s of speech",
    ]


def test_the_closing_lines_tell_of_gaps_and_of_silence(tmp_path):
    assert "1 playback gap in 4.0 s of speech, up to 1800 ms" in summary_lines(save(tmp_path / "a", holed()))[-1]
    assert summary_lines(save(tmp_path / "a", own_report("...")))[0] == "no speech was made, so there is no RTF"


def test_a_real_run_reads_the_same_from_its_report_its_timings_and_upstreams_keys(cli, tiny, question, tmp_path):
    run = tmp_path / "run"
    assert cli("duplex", "-m", tiny, "--input", question, "--stream-interval", 0, "-o", run)[0] == 0
    report = json.loads((run / "perf_report.json").read_text())
    _, text, whole = analyze(cli, tmp_path, report)
    assert "The weights are seeded" in text
    assert set(codes(whole)) <= {"playback_gap"}  # which depends on the host's speed
    assert all(stage["compute_ms"] > 0 for stage in whole["stages"].values())
    assert analyze(cli, tmp_path, (run / "stage_timing.jsonl").read_text())[2]["pooled_rtf"] == whole["pooled_rtf"] > 0
    bare = analyze(cli, tmp_path, {key: report[key] for key in ("meta", "frames", "audio_chunks")})[2]
    assert all(
        bare[key] == whole[key] is not None for key in ("llm_p95_ms", "first_audio_p95_ms", "tts_rtf", "verdict")
    )
