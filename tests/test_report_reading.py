import json
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from reports import analyze, as_lines, changed, own_report, peer_report, save

from omni_pipeline.commands import main


def test_every_fixture_gives_upstreams_figures_and_exit_code(shared, cli, tmp_path):
    folder = shared / "conformance/reports"
    reports = [path for path in folder.glob("*.json*") if ".expected" not in path.name]
    assert len(reports) >= 15
    for report in reports:
        expected = json.loads((folder / f"{report.stem}.expected.json").read_text())
        code, _, _ = cli("analyze", report, "--json", tmp_path / "result.json", "--html", tmp_path / "page.html")
        result = json.loads((tmp_path / "result.json").read_text())
        assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-6), report.name
        assert code == expected.get("exit_code", 0), report.name


def test_the_tool_runs_from_a_bare_clone_on_the_standard_library(tmp_path):
    for name in ("tools", "omni_pipeline"):
        shutil.copytree(ROOT / name, tmp_path / "clone" / name, ignore=shutil.ignore_patterns("__pycache__"))
    command = [sys.executable, "-I", "-S", "clone/tools/analyze_perf.py", save(tmp_path / "report.json", own_report())]
    done = subprocess.run([*command, "--md", "a.md", "--json", "a.json", "--html", "a.html"], cwd=tmp_path)
    assert done.returncode == 0
    assert json.loads((tmp_path / "a.json").read_text())["pooled_rtf"] == 0.6
    assert "| tts | 0.2000 | 33% |" in (tmp_path / "a.md").read_text()


SAVINGS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-be"),
    "whole numbers with a point": lambda text: re.sub(r": (\d+)\b(?!\.)", r": \1.0", text).encode(),
    "half a character": lambda text: text.encode().replace("好".encode(), "好".encode()[:2]),
    "a torn line added": lambda text: text.encode() + b'\n{"event":"t2w","wav":"wav_1',
    "the last line torn": lambda text: text.rstrip().encode()[:-1],
    "UTF-16 torn in a character": lambda text: (text + '\n{"e').encode("utf-16")[:-1],
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("kind", ["report", "timings"])
def test_how_a_file_was_saved_changes_nothing(cli, tmp_path, saving, kind):
    timings = as_lines(own_report()["stage_timing"]).replace('"tts",', '"tts", "text": "好",')
    report = timings if kind == "timings" else changed(peer_report("...SSS."), {"frames.3.text": "你好"})
    code, _, plain = analyze(cli, tmp_path, report)
    path = tmp_path / "report.json"
    path.write_bytes(SAVINGS[saving](path.read_text("utf-8")))
    assert cli("analyze", path, "--json", tmp_path / "again.json")[0] == code == 0
    again = json.loads((tmp_path / "again.json").read_text())
    assert again | {"frames": None} == plain | {"frames": None}  # a torn record is one frame less


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("<html>404</html>", "neither"),
        ("[1, 2]", "neither"),
        ('{"name": "package"}', "neither"),
        pytest.param("[" * 100_000, "neither", id="deep"),
        ('{"traceEvents": []}', "Perfetto"),
        (json.dumps(peer_report("...SS"))[:400], "cut short"),
        (json.dumps(peer_report("...SS")) * 2, "more than one"),
        ({"frames": 3}, "frames should be a list"),
        (changed(peer_report("..S"), {"frames.1.ms_total": None}), "frames[1].ms_total is missing"),
        (changed(peer_report("..S"), {"frames.1.ms_total": float("nan")}), "should be a number, not NaN"),
        (changed(peer_report("..S"), {"frames.1.is_speak": "false"}), "is_speak should be true or false"),
        (changed(peer_report("..S"), {"frames.2.t_push_ms": None}), "frame 3 opens a turn, but has no t_push_ms"),
        (changed(own_report(), {"spans.2": ["llm"]}), "spans[2] should be"),
        (changed(own_report(), {"omni_pipeline.version": 2}), "newer omni_pipeline"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_file_that_is_no_report_gets_one_line(cli, tmp_path, content, cause):
    code, text, (line,) = cli("analyze", save(tmp_path / "file.json", content))
    assert (code, text) == (1, "")
    assert "file.json" in line
    assert cause in line


def test_missing_files_and_outputs_that_would_destroy_something_are_refused(refused, tmp_path):
    assert "No such file" in refused("analyze", tmp_path / "absent.json")
    assert "a folder with neither" in refused("analyze", tmp_path)
    report = save(tmp_path / "report.json", own_report())
    assert "is an input" in refused("analyze", report, "--json", report)
    assert "of their own" in refused("analyze", report, "--json", tmp_path / "a", "--md", tmp_path / "a")
    assert "cannot write" in refused("analyze", report, "--html", tmp_path)
    assert json.loads(report.read_text()) == own_report()


def paths(node, prefix=""):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield f"{prefix}{key}"
        yield from paths(value, f"{prefix}{key}.")


@given(
    st.sampled_from(list(paths(own_report("SS")))),
    st.sampled_from([None, "x", "", -1, 0, 1e14, 10**400, float("inf"), True, [], {}, [[]], {"a": {}}]),
)
def test_no_damaged_field_gives_a_traceback(tmp_path_factory, path, value):
    folder = tmp_path_factory.mktemp("damaged")
    report = save(folder / "report.json", changed(own_report("SS"), {path: value}))
    assert main(["analyze", str(report), "--html", str(folder / "a"), "--json", str(folder / "b")]) in (0, 1, 2, 3)


def test_the_peers_stage_timings_are_taken_only_if_they_are_of_the_same_run(cli, tmp_path):
    report, timing = peer_report("...SSSS.."), own_report()["stage_timing"]
    del report["audio_chunks"][2:]
    save(tmp_path / "perf_report.json", report)
    save(tmp_path / "stage_timing.jsonl", as_lines(timing))
    text = cli("analyze", tmp_path)[1]
    assert "RTF: 0.6000" in text
    assert "Chunks missing from it: 2" in text
    save(tmp_path / "stage_timing.jsonl", as_lines(timing).replace('"duration_ms": 1000', '"duration_ms": 840'))
    assert "has no stage times" in cli("analyze", tmp_path)[1]
