import json
import os
import shutil
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
import soundfile
from helpers import REPLY, loud, quiet, write_wav
from PIL import Image

from omni_pipeline.minicpm.bundle import FILES, LLM_FILE
from omni_pipeline.minicpm.speech_stages import VocoderStage
from omni_pipeline.weights.gguf_file import GgufFile

UNPACED = ("--stream-interval", 0)


def outputs(folder):
    """All five files, each parsed."""
    return (
        soundfile.read(folder / "reply.wav", dtype="int16"),
        (folder / "transcript.txt").read_text(),
        json.loads((folder / "perf_report.json").read_text()),
        [json.loads(line) for line in (folder / "stage_timing.jsonl").read_text().splitlines()],
        json.loads((folder / "trace.json").read_text()),
    )


def test_the_output_files_and_nothing_beside_the_model(cli, linked_tiny, question, tmp_path):
    bundle = linked_tiny.parent
    before = sorted(bundle.rglob("*"))
    code, out, errors = cli("duplex", "-m", bundle, "--input", question, "--stream-interval", 20, "-o", tmp_path)
    assert (code, errors) == (0, [])
    assert sorted(bundle.rglob("*")) == before
    assert "minicpm-o-4.5" in out.splitlines()[0]
    (samples, rate), transcript, report, timing, trace = outputs(tmp_path)
    assert (len(samples), rate, transcript) == (960 * 103, 24000, f"assistant: {REPLY}\n")

    frames, chunks = report["frames"], report["audio_chunks"]
    assert [frame["t_push_ms"] for frame in frames] == list(range(0, 200, 20))
    assert [frame["is_speak"] for frame in frames] == [False] * 6 + [True] * 4
    assert all(
        frame["ms_total"] == pytest.approx(frame["t_done_ms"] - frame["t_push_ms"], abs=0.01) for frame in frames
    )
    assert [chunk["duration_s"] for chunk in chunks] == [0.84, 1, 1, 1, 0.28]
    run = report["omni_pipeline"]
    assert (run["version"], run["status"], run["frames_expected"], run["frames_done"]) == (1, "complete", 10, 10)
    assert run["facts"]["weights"] == "seeded"

    assert [record["wav"] for record in timing if record["event"] == "t2w"] == [
        f"wav_{number}.wav" for number in (7000, 8000, 9000, 10000, 10001)
    ]
    assert [record["src_cnt"] for record in timing if record["event"] == "tts"] == [7, 8, 9, 10]
    assert timing == report["stage_timing"]
    assert [record["cnt"] for record in timing if record["event"] == "chunk"] == list(range(1, 11))
    fields = {"apm": ["apm_ms"], "llm": ["llm_prefill_ms", "cost_llm_ms"], "tts": ["tts_ms"], "flow": ["flow_ms"]}
    for stage, names in fields.items():
        results = [
            span for span in report["spans"] if span[:2] == [stage, "compute"] and span[5] in ("result", "prefill")
        ]
        reported = sum(record.get(name, 0) for record in timing for name in names)
        assert reported >= sum(end - start for _, _, _, start, end, _ in results) - 0.1 > 0
    drawn = {event["name"] for event in trace["traceEvents"] if event["ph"] == "X"}
    assert drawn >= {"apm", "llm prefill", "llm", "tts", "flow", "vocoder"}


def test_numbered_frames_with_and_without_a_picture(cli, tiny, tmp_path):
    for index in range(5):
        write_wav(tmp_path / f"in_{index:04d}.wav", quiet(0.5 if index == 2 else 1))
    Image.new("RGB", (64, 48)).save(tmp_path / "in_0001.jpg")
    report = tmp_path / "elsewhere" / "r.json"
    words = ("duplex", "-m", tiny, "--test", tmp_path / "in_", 5, *UNPACED, "--no-tts", "--out-json", report)
    assert cli(*words, "-o", tmp_path / "out")[0] == 0
    document = json.loads(report.read_text())
    assert np.diff([frame["n_past_after"] for frame in document["frames"]]).tolist() == [79, 13, 18, 18]
    assert (document["meta"]["use_tts"], document["audio_chunks"]) == (False, [])
    assert soundfile.info(tmp_path / "out/reply.wav").frames == 0


@pytest.mark.slow
def test_a_quantised_llm(cli, linked_tiny, question, tmp_path):
    import llama_cpp

    quantised = linked_tiny.with_name("MiniCPM-o-4_5-Q4_K_M.gguf")
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert llama_cpp.llama_model_quantize(bytes(linked_tiny), bytes(quantised), params) == 0
    assert GgufFile(quantised).tensors["token_embd.weight"].kind == gguf.GGMLQuantizationType.Q4_K
    assert cli("duplex", "-m", quantised, "--input", question, *UNPACED, "-o", tmp_path)[0] == 0
    assert outputs(tmp_path)[1] == f"assistant: {REPLY}\n"


FAULTS = {
    "No such file": None,
    "truncated": lambda data: data[:-100],
    "inside its header": lambda data: data[:40],
    "Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "empty": lambda _: b"",
    "not a GGUF file": lambda _: b"<html>",
}


@pytest.mark.parametrize("name", [LLM_FILE, *FILES.values()])
@pytest.mark.parametrize("fault", [*FAULTS, "another model"])
def test_a_bad_model_file_is_named(refused, tiny, linked_tiny, question, tmp_path, name, fault):
    path = linked_tiny.parent / name
    path.unlink()
    if fault not in FAULTS:
        path.symlink_to(tiny.parent / FILES["audio" if "vision" in name else "vision"])
    elif FAULTS[fault]:
        path.write_bytes(FAULTS[fault]((tiny.parent / name).read_bytes()))
    line = refused("duplex", "-m", linked_tiny, "--input", question, "-o", tmp_path / "out")
    path.unlink(missing_ok=True)
    assert str(path) in line
    assert fault in line or fault not in FAULTS
    assert not (tmp_path / "out/reply.wav").exists()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (LLM_FILE, b"blk.1.ffn_up", b"blk.1.ffn_xx"),
        (LLM_FILE, b"<|listen|>", b"<|xxxxxx|>"),
        (FILES["tts"], b"blk.1.ffn_up", b"blk.1.ffn_xx"),
        (FILES["audio"], b"blocks.1.mlp.0", b"blocks.1.xxx.0"),
        (FILES["flow_matching"], b"blocks.1.mlp.fc1", b"blocks.1.mlp.xxx"),
        (FILES["hifigan2"], b"ups.2", b"xxx.2"),
    ],
)
def test_a_file_that_differs_deep_inside_is_named(refused, linked_tiny, question, tmp_path, name, old, new):
    path = linked_tiny.parent / name
    data = path.read_bytes().replace(old, new)
    path.unlink()
    path.write_bytes(data)
    assert str(path) in refused("duplex", "-m", linked_tiny, "--input", question, "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--set", "ode_steps=4"), "prompt_cache.gguf: made for 2 ODE steps"),
        (("--tts-queue", 0), "--tts-queue: stages.tts.queue should be greater than or equal to 1"),
        (("-c", 40), "a context of 40 positions is too small"),
        (("--device", "npu:99"), "device npu:99"),
        (("--device", "cuda:99"), "device cuda:99"),
        (("--numa-node", 999), "no NUMA node 999"),
        (("--set", "stages.llm.cpus=8000"), "stages.llm.cpus"),
        (("--stream-interval", "-5"), "--stream-interval"),
        (("--ref-audio", "absent.wav"), "absent.wav"),
        (("--frobnicate",), "--frobnicate"),
    ],
)
def test_a_bad_setting_is_named_and_earlier_output_is_kept(cli, refused, tiny, question, tmp_path, words, cause):
    (tmp_path / ".omni_pipeline").touch()
    (tmp_path / "reply.wav").write_text("earlier")
    assert cause in refused("duplex", "-m", tiny, "--input", question, "-o", tmp_path, *words)
    assert (tmp_path / "reply.wav").read_text() == "earlier"


def test_the_input_is_never_overwritten(refused, tiny, question, tmp_path):
    shutil.copy(question, tmp_path / "reply.wav")
    assert "would be overwritten" in refused("duplex", "-m", tiny, "--input", tmp_path / "reply.wav", "-o", tmp_path)
    assert "cannot write" in refused("duplex", "-m", tiny, "--input", question, "-o", tmp_path / "reply.wav" / "x")


def test_a_stage_that_fails_leaves_valid_output(refused, tiny, question, tmp_path, monkeypatch):
    process = VocoderStage.process
    monkeypatch.setattr(VocoderStage, "process", lambda self, item: process(self, None if item.final else item))
    line = refused("duplex", "-m", tiny, "--input", question, *UNPACED, "-o", tmp_path)
    assert "the vocoder stage failed at frame 10" in line
    (samples, _), _, report, _, _ = outputs(tmp_path)
    assert (len(samples), report["omni_pipeline"]["status"]) == (92160, "failed")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_valid_partial_output(tiny, tmp_path, number):
    if signal.getsignal(number) == signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("runs under nohup")
    recording = write_wav(tmp_path / "long.wav", loud(1), quiet(3000))
    command = [sys.executable, "-m", "omni_pipeline.duplex", "-m", tiny, "--input", recording, "-o", tmp_path]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*command, "--stream-interval", "100"], env=os.environ | {"OMNI_T2W_PROFILE": "2"}, **options
    ) as child:
        assert any("flow" in line and "vocoder" in line for line in child.stdout)
        child.send_signal(number)
        _, errors = child.communicate()
    recording.unlink()
    assert (child.returncode, errors) == (128 + number, "")
    (samples, _), transcript, report, _, _ = outputs(tmp_path)
    assert len(samples) == sum(chunk["n_samples"] for chunk in report["audio_chunks"]) > 0
    assert transcript.startswith("assistant: Hello there, friend")
    run = report["omni_pipeline"]
    assert run["status"] == "interrupted"
    assert len(report["frames"]) == run["frames_done"] < run["frames_expected"] == 3001
