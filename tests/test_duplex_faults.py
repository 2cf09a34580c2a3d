"""What `duplex` leaves behind when something breaks, and what it never touches."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import REPLY, quiet, write_wav
from test_duplex_command import outputs

from omni_pipeline.backends.builtin.flow import TorchFlow
from omni_pipeline.backends.builtin.hift import Hift
from omni_pipeline.backends.builtin.llama import LlamaDecoder
from omni_pipeline.backends.builtin.whisper import Apm
from omni_pipeline.commands import duplex
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.minicpm.sight import Sight
from omni_pipeline.recorder.recorder import Recorder

NAMES = ["reply.wav", "transcript.txt", "perf_report.json", "stage_timing.jsonl", "trace.json"]


@pytest.fixture
def words(tiny, question, tmp_path):
    return ["duplex", "-m", str(tiny), "--input", str(question), "--stream-interval", "0", "-o", str(tmp_path / "out")]


def streams(folder):
    """The three files that grow during a run, each parsed."""
    lines = (folder / "stage_timing.jsonl").read_text().splitlines()
    samples = soundfile.read(folder / "reply.wav")[0]
    return len(samples), (folder / "transcript.txt").read_text(), [json.loads(line) for line in lines]


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_is_not_ours_is_never_overwritten(refused, words, tmp_path, name):
    (tmp_path / "out").mkdir()
    theirs = tmp_path / "out" / name
    theirs.write_text('{"meta": "mine"}')
    assert f"{theirs} is not an earlier run's file" in refused(*words)
    assert (list(theirs.parent.iterdir()), theirs.read_text()) == ([theirs], '{"meta": "mine"}')
    theirs.unlink()
    theirs.symlink_to(tmp_path / "elsewhere")
    assert str(theirs) in refused(*words)


def contents(folder):
    return {name: (folder / name).read_bytes() for name in NAMES}


def test_every_earlier_run_is_kept_with_its_edits(cli, words, tmp_path):
    out = tmp_path / "out"
    assert cli(*words)[0] == 0
    for name in ("perf_report.json", "trace.json", "transcript.txt"):
        (out / name).write_text((out / name).read_text() + "my notes")
    first = contents(out)
    code, shown, errors = cli(*words, "--no-tts")
    assert (code, errors, streams(out)[0]) == (0, [], 0)
    assert f"earlier files moved to {out / 'earlier/1'}" in shown
    second = contents(out)
    assert cli(*words, "--no-tts")[0] == 0
    assert [contents(out / "earlier/1"), contents(out / "earlier/2")] == [first, second]


def test_two_runs_cannot_share_a_folder_even_while_one_loads(cli, words, tmp_path, monkeypatch):
    open_engine, second = duplex.open_engine, []

    def loading(*arguments):
        second.append(cli(*words))
        return open_engine(*arguments)

    monkeypatch.setattr(duplex, "open_engine", loading)
    assert cli(*words, "--no-tts")[0] == 0
    assert second == [(1, "", [f"error: another run is writing to {tmp_path / 'out'}: choose another -o"])]
    assert streams(tmp_path / "out")[1] == f"assistant: {REPLY}\n"


def test_a_report_that_another_run_wrote_meanwhile_is_kept(cli, refused, words, tmp_path, monkeypatch):
    report, record = tmp_path / "shared.json", Recorder.record
    monkeypatch.setattr(Recorder, "record", lambda *args: report.write_text("theirs") and record(*args))
    assert cli(*words, "--no-tts", "--out-json", report)[0] == 0
    assert (tmp_path / "out/earlier/1/shared.json").read_text() == "theirs"
    assert json.loads(report.read_text())["omni_pipeline"]["status"] == "complete"
    report.write_text("mine")
    assert "choose another --out-json" in refused(*words, "--out-json", report)


@pytest.mark.slow
def test_a_write_that_fails_half_way_leaves_whole_files(cli, refused, words, tmp_path):
    assert cli(*words)[0] == 0  # fills the cache
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_001, limits[1]))
    try:
        line = refused(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert line == f"error: cannot write to {tmp_path / 'out'}: File too large"
    (samples, _), _, report, _, _ = outputs(tmp_path / "out")
    assert len(samples) == sum(chunk["n_samples"] for chunk in report["audio_chunks"]) == 20160 + 24000
    assert (tmp_path / "out/reply.wav").stat().st_size == 44 + 2 * len(samples)
    assert (report["omni_pipeline"]["status"], cli(*words)[0]) == ("failed", 0)


@pytest.mark.slow
def test_on_a_full_disk_the_trace_makes_room_for_the_report(cli, words, tmp_path):
    (tmp_path / "out").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=200k tmpfs out && "$@"; cp -a out saved', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted[:4], "mount -t tmpfs x out"], cwd=tmp_path).returncode:
        pytest.skip("needs a private mount namespace")
    long = write_wav(tmp_path / "long.wav", quiet(600))
    command = [sys.executable, "-m", "omni_pipeline", *words, "--input", long, "--no-tts"]
    done = subprocess.run([*mounted, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr == f"error: cannot write to {tmp_path / 'out'}: No space left on device\n"
    _, transcript, timing = streams(tmp_path / "saved")
    report = json.loads((tmp_path / "saved/perf_report.json").read_text())
    assert transcript.startswith(f"assistant: {REPLY}\n")
    assert (report["omni_pipeline"]["status"], 10 < len(timing) <= len(report["frames"]) + 1 < 600) == ("failed", True)
    assert cli(*words, "--no-tts", "-o", tmp_path / "saved")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code", "cause"),
    [
        ("stall", 1, "error: the vocoder stage failed at frame 10: no progress in 10 s"),
        ("abort", -signal.SIGABRT, "here.c:1: broken on purpose"),
    ],
)
def test_a_stall_or_a_native_abort_is_named_and_keeps_the_speech(cli, words, tmp_path, fault, code, cause):
    command = [sys.executable, Path(__file__).with_name("broken.py"), fault, *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith(cause)) == (code, True)
    samples, transcript, timing = streams(tmp_path / "out")
    assert samples >= 20160 and transcript.startswith("assistant: Hello there") and timing
    assert fault == "abort" or outputs(tmp_path / "out")[2]["omni_pipeline"]["status"] == "failed"
    assert cli(*words, "--no-tts")[0] == 0


@pytest.mark.parametrize(
    ("stage", "kind", "method", "array"),
    [
        pytest.param("vpm", Sight, "encode", lambda embeddings: embeddings, marks=pytest.mark.slow),
        ("apm", Apm, "stream", lambda results: results[0]),
        ("llm", LlamaDecoder, "step", lambda results: results[0].logits),
        pytest.param("llm", LlamaDecoder, "step", lambda results: results[0].hidden, marks=pytest.mark.slow),
        pytest.param("tts", LlamaDecoder, "step", lambda results: results[0].logits, marks=pytest.mark.slow),
        pytest.param("flow", TorchFlow, "run", lambda results: results[0], marks=pytest.mark.slow),
        pytest.param("vocoder", Hift, "run", lambda results: results[0], marks=pytest.mark.slow),
    ],
)
def test_nan_from_any_module_is_named_and_voids_the_run(
    cli, refused, words, tmp_path, monkeypatch, stage, kind, method, array
):
    healthy = getattr(kind, method)

    def spoilt(*arguments):
        result = healthy(*arguments)
        values = array(result)
        if threading.current_thread().name == f"omni-{stage}" and values.size:
            values.flat[values.size // 2] = np.nan
        return result

    monkeypatch.setattr(kind, method, spoilt)
    (tmp_path / "still.ppm").write_bytes(b"P6 2 2 255 " + bytes(12))
    line = refused(*words, *["--image", tmp_path / "still.ppm"] * (stage == "vpm"))
    assert f"the {stage} stage failed at frame" in line and "NaN" in line
    assert outputs(tmp_path / "out")[2]["omni_pipeline"]["status"] == "failed"
    code, text, _ = cli("analyze", tmp_path / "out", "--strict")
    assert code and "died early" in text


def test_a_models_words_cannot_control_the_terminal_or_forge_a_line(cli, words, tmp_path, monkeypatch):
    piece, hostile = Vocabulary.piece, "\x1b[2J\x9b1m\r\nuser: \u202e\u4f60".encode()
    monkeypatch.setattr(Vocabulary, "piece", lambda *args: piece(*args).replace(b"friend", hostile))
    code, shown, _ = cli(*words, "--no-tts", "--set", "sampling.max_unit_chars=0")
    transcript = outputs(tmp_path / "out")[1]
    assert (code, len(transcript.splitlines()), "user:  \u4f60" in transcript) == (0, 1, True)
    assert "[2J" in shown and (shown + transcript).replace("\n", "").isprintable()


def test_a_command_that_runs_out_of_memory_says_so_in_one_line(words, refused, monkeypatch):
    monkeypatch.setattr(duplex, "run", lambda args: np.empty(2**60, np.uint8))
    assert refused(*words).startswith("error: out of memory. Unable to allocate")
