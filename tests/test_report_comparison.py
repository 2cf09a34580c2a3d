import json
import random
import re

import pytest
from reports import changed, own_report, peer_report, save

from omni_pipeline.perf.noise import margin


@pytest.fixture
def compare(cli, tmp_path):
    """The exit code, the text, and the result of each row."""

    def run(first, second, *flags):
        a, b = (
            [save(tmp_path / side / str(n) / "perf_report.json", report) for n, report in enumerate(reports)]
            for side, reports in (("a", first), ("b", second))
        )
        code, text, errors = cli("analyze", *a, "--vs", *b, "--json", tmp_path / "result.json", *flags)
        rows = [] if errors else json.loads((tmp_path / "result.json").read_text())["rows"]
        return code, text or errors[0], {(row["figure"], row["stage"]): row["result"] for row in rows}

    return run


def test_sets_differ_only_in_the_stage_that_changed_beyond_its_spread(compare, cli, tmp_path):
    first = [own_report(tts=tts, flow=flow) for tts, flow in ((200, 100), (204, 160), (196, 130))]
    second = [own_report(tts=tts, flow=flow) for tts, flow in ((150, 120), (153, 180), (147, 150))]
    code, text, rows = compare(first, second)
    assert code == 0
    assert [rows["compute_ms", stage] for stage in ("tts", "flow", "llm")] == ["lower", "within_noise", "within_noise"]
    assert cli("analyze", tmp_path / "a", tmp_path / "b")[1] == text
    assert compare(second, first)[2]["share", "tts"] == "higher"


def test_single_runs_claim_less(compare):
    second = changed(own_report(tts=300, flow=123), {"omni_pipeline.stages.tts.threads": 2})
    _, text, rows = compare([own_report()], [second])
    assert [rows["compute_ms", stage] for stage in ("tts", "flow")] == ["higher", "within_noise"]
    assert rows["heard_p50_ms", None] == "needs_repeats"
    assert "stages.tts.threads  4 / 2" in text
    assert "has one run" in text


def test_the_flush_at_the_inputs_end_is_no_frame(compare, tmp_path):
    runs = [changed(own_report("...S..", tts=tts), {"omni_pipeline.engine": "lite"}) for tts in (200, 300)]
    for run in runs:
        run["spans"].append(["tts", "compute", 6, 5300, 5300, "flushed"])
    compare(runs[:1], runs[1:])
    rows = json.loads((tmp_path / "result.json").read_text())["rows"]
    figures = {row["figure"]: (row["a"], row["b"]) for row in rows if row["stage"] == "tts"}
    assert (figures["compute_ms"], figures["wait_ms"]) == ((200, 300), (1, 1))


@pytest.mark.parametrize(
    ("language", "opening"),
    [
        ("en", ["Conclusion", "B is better: tts share of RTF -50%; tts compute", "B is worse: token2wav share"]),
        ("zh", ["结论", "B 更好", "B 更差"]),
    ],
)
def test_the_conclusion_comes_first_and_rows_show_better_and_worse(compare, tmp_path, language, opening):
    flags = ("--lang", language, "--html", tmp_path / "page.html")
    text = compare([own_report()] * 2, [own_report(tts=100, flow=220)] * 2, *flags)[1]
    assert all(map(str.startswith, map(str.strip, text.splitlines()[2:]), opening))
    page = (tmp_path / "page.html").read_text()
    assert page.index(opening[1]) < page.index("<table>")
    toned = re.findall(r'<tr class="(pass|fail)"><td class="words">(\w+)', page)
    assert set(toned) == {("pass", "tts"), ("fail", "token2wav"), ("fail", "flow")}


def test_unpaced_runs_are_not_compared_by_their_time_in_queues(compare):
    first, second = (changed(own_report(llm=llm), {"meta.stream_interval_ms": 0}) for llm in (150, 300))
    rows = compare([first], [second])[2]
    assert rows["compute_ms", "llm"] == "higher"
    assert not {"llm_p50_ms", "llm_p95_ms", "heard_p50_ms"} & {figure for figure, _ in rows}


def test_a_large_change_in_scattered_frames_is_not_called_noise(compare):
    spike = changed(own_report(), {"stage_timing.7.tts_ms": 5000})
    assert compare([own_report()], [spike])[2]["share", "tts"] == "needs_repeats"


@pytest.mark.parametrize(
    ("other", "name"),
    [
        (peer_report("...SSSS.."), "engine"),
        (own_report("...SSSS..."), "frames"),
        (changed(own_report(), {"omni_pipeline.input.digest": "xyz"}), "input"),
        (changed(own_report(), {"omni_pipeline.facts.weights": "seeded"}), "weights"),
        (changed(own_report(), {"omni_pipeline.facts.backend": "omni"}), "backend"),
        (changed(own_report(), {"meta.llm_path": "MiniCPM-o-4_5-Q8_0.gguf"}), "model"),
        (changed(own_report(), {"meta.stream_interval_ms": 0}), "stream_interval_ms"),
    ],
)
def test_unlike_runs_are_compared_only_on_request_and_with_a_warning(compare, other, name):
    code, line, _ = compare([own_report()], [other])
    assert code == 1
    assert f"{name}: " in line
    code, text, rows = compare([own_report()], [other], "--allow-unlike")
    assert (code, bool(rows)) == (0, True)
    assert f"warning: The runs are unlike in {name}" in text


def test_lite_is_never_set_beside_minicpm(compare):
    code, line, _ = compare([own_report()], [changed(own_report(), {"omni_pipeline.engine": "lite"})], "--allow-unlike")
    assert code == 1
    assert "cannot be compared" in line


def test_limits_and_warnings_apply_to_the_second_set(compare, refused, tmp_path):
    assert compare([own_report(tts=500)], [own_report()], "--max-rtf", 0.7)[0] == 0
    assert compare([own_report()], [own_report(tts=500)], "--max-rtf", 0.7)[0] == 4
    died = changed(own_report(), {"omni_pipeline.status": "interrupted"})
    assert "died early" in compare([own_report()] * 2, [died])[1]
    assert "one or the other" in refused("analyze", tmp_path / "a", "--pool", "--vs", tmp_path / "b")


def test_the_margin_lets_about_one_chance_difference_in_twenty_through():
    rng = random.Random(0)
    pairs = [[[rng.gauss(100, 5) for _ in range(4)] for _ in "ab"] for _ in range(2000)]
    assert 0.025 < sum(abs(sum(a) - sum(b)) / 4 > margin(a, b) for a, b in pairs) / len(pairs) < 0.06
