"""`evaluate` on the tiny bundle, whose one reply has no letter in it."""

import json
import os
import subprocess

import pytest
import soundfile
from helpers import loud, write_wav
from made_up_sets import draw, write_daily_omni, write_table, write_video_mme
from PIL import Image
from test_chat import CUE, REPLY, prompts  # noqa: F401
from test_reading import PASSAGE_SAMPLES, write_prompt_bundle
from test_voices import write_models

from omni_pipeline.backends.builtin.flow import TorchFlow
from omni_pipeline.commands.evaluate import runs
from omni_pipeline.evaluation import questions
from omni_pipeline.evaluation.results import open_results
from omni_pipeline.minicpm.voice_file import voice_steps

SYSTEM = (
    "<|im_start|>system\n模仿音频样本的音色并生成新的内容。\n<|audio_start|><|audio_end|>"
    "你的任务是用这种声音模式来当一个助手。请认真、高质量地回复用户的问题。请用高自然度的方式和用户聊天。<|im_end|>\n"
)
INSTRUCTION = (
    "Carefully read the following question and select the letter corresponding to the correct answer."
    "Highlight the applicable choices without giving explanations.\nWhat colour is the shape?\nOptions:\n"
)
FRAME = "<image>[64]</image>\n"


@pytest.fixture
def evaluate(cli, tiny, tmp_path):
    """Run a suite on the data in `tmp_path`: the exit code, the summary, the rows, and all that it printed."""

    def run(suite, *words, output="out", model=("-m", tiny)):
        code, out, errors = cli("evaluate", suite, tmp_path, *model, "--device=cpu", "-o", tmp_path / output, *words)
        rows = [json.loads(line) for line in (tmp_path / output / "items.jsonl").read_bytes().splitlines()]
        return code, json.loads((tmp_path / output / "summary.json").read_bytes()), rows, "\n".join([out, *errors])

    return run


def test_daily_omnis_prompt_is_the_harnesss(evaluate, tmp_path, prompts):  # noqa: F811
    first, _ = write_daily_omni(tmp_path, 1)
    code, summary, rows, _ = evaluate("daily-omni")
    options = "".join(f"{option[0]}. {option}\n" for option in first["choices"])
    media = f"{FRAME}<|audio_start|>[10]<|audio_end|>\n{FRAME}<|audio_start|>[13]<|audio_end|>\n"
    last = "Please select the correct answer from the options above. Only respond with the letter."
    assert prompts[0] == f"{SYSTEM}<|im_start|>user\n{media}{INSTRUCTION}{options}{last}<|im_end|>\n{CUE}"
    assert prompts[1].count("<|im_start|>user") == 1
    assert (code, [row["reply"] for row in rows], summary["unanswered"]) == (0, [REPLY] * 2, ["v0-1", "v0-2"])
    assert rows[1]["cached_tokens"] > rows[0]["cached_tokens"] + 256
    wanted = {"sampling.temperature": 0, "sampling.repetition_penalty": 1.02, "sampling.repetition_window": 64}
    assert wanted.items() <= summary["settings"].items()
    assert (summary["version"], summary["scores"]["accuracy"]["gate"]["reasons"][0]) == (1, "the weights are seeded")


@pytest.fixture
def downloaded(linked_tiny):
    """As `download` leaves the bundle: with the makers' reference voice."""
    (linked_tiny.parent / "assets").mkdir()
    write_wav(linked_tiny.parent / "assets/HT_ref_audio.wav", loud(2))
    return linked_tiny


def test_a_question_has_a_reference_voice_only_if_one_is_named(evaluate, downloaded, tmp_path, prompts):  # noqa: F811
    write_video_mme(tmp_path, 1)
    *_, shown = evaluate("video-mme", "--first=1", model=("-m", downloaded))
    assert "warning" not in shown
    own = write_wav(tmp_path / "own.wav", loud(3))
    evaluate("video-mme", "--first=1", "--ref-audio", own, model=("-m", downloaded), output="own")
    systems = [prompt.partition("<|im_start|>user")[0] for prompt in prompts]
    assert systems == [SYSTEM, SYSTEM.replace("<|audio_start|>", "<|audio_start|>[30]")]


def test_faults_are_counted_and_named_and_the_next_run_does_only_what_is_left(evaluate, tmp_path, prompts):  # noqa: F811
    table = write_video_mme(tmp_path, 3)
    write_table(tmp_path, [*table[:5], table[5] | {"question": None}])
    (tmp_path / "data/v1-file.mp4").rename(tmp_path / "late.mp4")
    code, summary, rows, shown = evaluate("video-mme", "--conversations=2")
    options = "\n".join(table[0]["options"])
    assert f"{SYSTEM}<|im_start|>user\n{FRAME}{INSTRUCTION}{options}<|im_end|>\n{CUE}" in prompts
    assert (code, summary["items"]) == (1, {"chosen": 6, "done": 6, "faults": 3})
    assert [row.get("fault") for row in rows] == [None, None, "data", "data", None, "data"]
    assert "v1-file.mp4: No such file" in shown and "row 6: its question is missing" in shown

    (tmp_path / "late.mp4").rename(tmp_path / "data/v1-file.mp4")
    write_table(tmp_path, [table[0] | {"question": "Which?"}, *table[1:]])
    with (tmp_path / "out/items.jsonl").open("ab") as file:
        file.write(b'{"id": "v1-1", "dig')
    prompts.clear()
    code, summary, _, shown = evaluate("video-mme")
    assert (code, summary["faults"], len(prompts)) == (0, [], 4)
    assert "2 of 6 items are done already" in shown
    code, _, _, shown = evaluate("video-mme", "--set=sampling.temperature=1")
    assert code == 1 and "other settings (sampling.temperature 0.0 -> 1.0)" in shown


@pytest.mark.slow
def test_every_seat_is_used(evaluate, tmp_path, monkeypatch):
    write_video_mme(tmp_path, 4)
    taken, ask = [], questions.Asker.ask

    def spy(self, *args):
        reply = ask(self, *args)
        taken.append(self._engine.usage()["taken"])
        return reply

    monkeypatch.setattr(questions.Asker, "ask", spy)
    assert evaluate("video-mme", "--conversations=3")[0] == 0
    assert (len(taken), max(taken)) == (8, 3)


def test_what_cannot_run_is_refused_before_anything_loads(refused, tiny, tmp_path):
    def refusal(*words):
        return refused("evaluate", *words, "-m", tiny, "-o", tmp_path / "out")

    assert "has no daily_omni.jsonl or qa.json" in refusal("daily-omni", tmp_path)
    write_video_mme(tmp_path, 1)
    assert "no row can be used" in refusal("daily-omni", tmp_path / "test-00000-of-00001.parquet")
    assert "at most 1" in refusal("video-mme", tmp_path, "--subset=10")
    assert "not the folder of an earlier run" in refusal("video-mme", tmp_path, "--against", tmp_path)
    (tmp_path / "out").touch()
    assert "is a file: name a folder with -o" in refusal("video-mme", tmp_path)
    (tmp_path / "out").unlink()
    with open_results(tmp_path / "out"):
        assert "another run is writing" in refusal("video-mme", tmp_path)
    (tmp_path / "data/v0-file.mp4").unlink()
    assert "none of the videos is there" in refusal("video-mme", tmp_path)
    (tmp_path / "out/summary.json").write_text('{"format": "omni_pipeline.evaluation", "version": 2}')
    assert "needs a newer omni_pipeline" in refusal("video-mme", tmp_path)


def write_scorers(folder):
    """Doubles of the harness's two scripts, with their arguments and the form of their output."""
    tools = folder / "tts_seed/eval_tools"
    (tools / "speaker_verification").mkdir(parents=True)
    pairs = "import sys\npairs = [line.strip().split('|') for line in open(sys.argv[1])]\n"
    heard = "f'{a}\\t0.25\\t{b}\\theard\\t0\\t0\\t0\\n'"
    (tools / "run_wer.py").write_text(f"{pairs}open(sys.argv[2], 'w').writelines({heard} for a, b in pairs)")
    alike = "[f'{a}_0_-1|{b}_0_-1\\t0.5\\n' for a, b in pairs] + ['avg score: 0.5']"
    (tools / "speaker_verification/verification_pair_list_v2.py").write_text(
        f"{pairs}open(sys.argv[-1], 'w').writelines({alike})"
    )
    return folder


@pytest.mark.slow
def test_speech_is_cloned_at_ten_steps_and_scored_again_without_being_made_again(evaluate, tmp_path, monkeypatch):
    write_wav(tmp_path / "clip.wav", loud(1))
    (tmp_path / "meta.lst").write_text("a|x|clip.wav|你好\nb|x|clip.wav|你们好吗\nc|x|gone.wav|好\n")
    steps, use = [], TorchFlow.use
    monkeypatch.setattr(TorchFlow, "use", lambda *a: (steps.append(voice_steps(a[0]._bundle, a[2])), use(*a))[1])
    monkeypatch.setattr(runs, "load_whisper", lambda _: lambda sound: "你好")
    code, summary, rows, shown = evaluate("seed-tts", "--voice-models", write_models(tmp_path))
    assert (code, steps, [row.get("wer") for row in rows]) == (1, [10], [0, 0.5, None])
    assert soundfile.info(tmp_path / "out/speech/b.wav").frames == PASSAGE_SAMPLES
    assert "gone.wav: No such file" in shown and "not by the official scorers" in shown

    monkeypatch.setattr(runs, "open_for_cloning", None)
    for name in ("SPEAKER_CKPT", "PARAFORMER_MODEL"):
        monkeypatch.setenv(name, str(tmp_path))
    words = "--voice-models", tmp_path, "--first=2", "--official-scorers", write_scorers(tmp_path / "harness")
    code, summary, rows, _ = evaluate("seed-tts", *words)
    assert (code, [score["value"] for score in summary["scores"].values()]) == (0, [25, 0.5])
    assert rows[0]["transcript"] == "heard"


@pytest.fixture
def stand_ins(cli, tmp_path):
    assert cli("evaluate", "harness", tmp_path / "my bin", "--device=cpu", "-c=1024")[0] == 0
    return tmp_path / "my bin"


def test_the_real_programs_are_never_overwritten(refused, stand_ins):
    (stand_ins / "llama-omni-tts-eval").write_bytes(b"\x7fELF")
    assert "is no stand-in" in refused("evaluate", "harness", stand_ins)
    assert "is a file" in refused("evaluate", "harness", stand_ins / "llama-omni-eval-cli")


@pytest.mark.slow
def test_the_question_program_speaks_the_harnesss_protocol(stand_ins, downloaded, tmp_path):
    Image.fromarray(draw("red", "star", 48)).save(tmp_path / "0.jpg")
    infer = {"type": "infer", "id": "q", "frames": ["0.jpg"], "audios": [str(write_wav(tmp_path / "0.wav", loud(1)))]}
    infer |= {"prompt": "哪个", "max_slice_nums": 0, "n_predict": 2}
    requests = [{"type": "ping"}, infer | {"frames": ["1.jpg"]}, infer, [], {"type": "quit"}, {"type": "ping"}]
    flags = (
        "-c 40960 -ngl 999 --max-slice-nums 0 --n-predict 128 --temp 0.0 --top-p 0.8 --top-k 100 --repeat-penalty 1.02"
    )
    done = subprocess.run(
        [stand_ins / "llama-omni-eval-daily-cli", "-m", downloaded, *flags.split(), "--seed", "42"],
        input="".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests).encode(),
        capture_output=True,
        check=True,
        cwd=tmp_path,
        env=os.environ | {"LC_ALL": "C"},
    )
    ready, pong, missing, result, error = map(json.loads, done.stdout.splitlines())
    assert (ready, pong, error["type"]) == ({"type": "ready"}, {"type": "pong"}, "error")
    assert not missing["ok"] and "1.jpg: No such file" in missing["error"]
    assert result == {"type": "result", "id": "q", "ok": True, "response": "That was"}
    assert b"reference voice: none, as in the harness" in done.stderr


@pytest.mark.slow
def test_the_speech_program_completes_a_manifest(cli, tiny, tmp_path):
    clip, bundle = write_wav(tmp_path / "clip.wav", loud(1)), write_prompt_bundle(tmp_path / "bundle")
    lines = [
        (clip, bundle, "你好", tmp_path / "new/a.wav"),
        (clip, tmp_path, "好", tmp_path / "b.wav"),
        (clip, bundle, "好", clip),
    ]
    (tmp_path / "m.tsv").write_text("".join("\t".join(map(str, line)) + "\n" for line in lines))
    flags = "--language zh --seed 42 --temperature 0.3 -ngl 999 --t2w-device gpu:0 --teacher-forcing"
    files = "-m", tiny.parent, "--manifest", tmp_path / "m.tsv", "--tts", next(tiny.parent.glob("tts/*tts-F16*"))
    code, out, _ = cli("evaluate", "stand-in", "--set", "device=cpu", "llama-omni-tts-eval", *files, *flags.split())
    assert (code, out.splitlines()[-1]) == (0, "1 spoken, 1 failed, 1 already there")
    assert soundfile.info(tmp_path / "new/a.wav").frames == PASSAGE_SAMPLES
    assert not list(tmp_path.glob("b.wav*"))
