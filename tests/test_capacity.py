"""`capacity`: what counts as late, the search, and the memory that seats take."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import quiet, write_wav

from omni_pipeline import Decision, Interrupted, Settings, Speech
from omni_pipeline.commands import capacity
from omni_pipeline.commands.capacity.trial import Listener, Outcome
from omni_pipeline.recipes import find_model, memory


def speech(frame, time_ms, seconds=1.0, final=False):
    return Speech(frame=frame, time_ms=time_ms, samples=np.zeros(round(seconds * 100)), rate=100, turn=0, final=final)


def heard(frame_ms, *events):
    listener = Listener(frame_ms)
    for event in events:
        listener.hear(event)
    return listener.delays_ms, listener.late_seconds(), listener.gaps


def test_a_second_is_late_if_its_decision_or_its_speech_is():
    decisions = [Decision(state="speak", frame=n, time_ms=ms) for n, ms in ((1, 1000), (2, 1200), (3, 3001))]
    assert heard(1000, *decisions) == ({0: 1000, 1: 200, 2: 1001}, 1, 0)
    assert heard(1000, speech(1, 500), speech(2, 2100), speech(3, 2600)) == ({0: 500, 1: 1100, 2: 600}, 1, 1)


def test_speech_made_ahead_is_due_when_it_would_be_played():
    turn = [speech(11, 1800, 3), speech(11, 4500, 3), speech(11, 8100, final=True)]
    assert heard(100, *turn) == ({1: 800, 4: 500, 7: 1100}, 1, 1)
    for end in (turn[-1], Interrupted(frame=12)):
        assert heard(100, turn[0], end, speech(201, 20300))[0][20] == 300


@pytest.fixture
def host_that_holds(monkeypatch):
    def passing(*counts):
        def trial(engine, callers, seconds, *_, **__):
            count = len(callers)
            assert [len(list(caller)) for caller in callers] == [seconds] * count
            return Outcome(count, count * seconds, 9 * (count not in counts), 300 * count, 0, 1, count in counts)

        monkeypatch.setattr(capacity, "hold_conversations", trial)

    return passing


@pytest.mark.parametrize(
    ("passing", "tried", "held", "verdict"),
    [
        ((1, 2, 4), 3, 2, "holds 2 real-time conversations with sound only"),
        ((), 1, 0, "cannot hold one"),
        ((1, 2, 3, 4), 4, 4, "at least 4"),
    ],
)
def test_the_answer_is_the_largest_count_with_every_smaller_one(
    cli, tiny, tmp_path, host_that_holds, passing, tried, held, verdict
):
    host_that_holds(*passing)
    files = "--plot", tmp_path / "plot.svg", "--json", tmp_path / "figures.json"
    code, text, _ = cli("capacity", "-m", tiny, "--no-tts", "--conversations", 4, *files)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert (code, figures["version"], figures["conversations"], len(figures["trials"])) == (0, 1, held, tried)
    assert verdict in text and "seeded" in text.splitlines()[-1]
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}title")) == tried


def test_every_caller_says_all_of_a_long_input_and_a_silent_model_is_owned_up_to(cli, tiny, tmp_path, monkeypatch):
    said = []

    def trial(engine, callers, seconds, *_, **__):
        said.extend([round(10 * float(frame.sound.mean())) for frame in caller] for caller in callers)
        return Outcome(len(callers), 8, 0, 100, 0, speech_s=0, passed=True)

    monkeypatch.setattr(capacity, "hold_conversations", trial)
    talk = write_wav(tmp_path / "talk.wav", *(quiet(1) + level / 10 for level in (1, 2, 3, 4)))
    text = cli("capacity", "-m", tiny, "--no-tts", "--only", 2, "--seconds", 4, "--input", talk)[1]
    assert said == [[1, 2, 3, 4], [3, 4, 1, 2]]
    assert "no speech was made" in text


@pytest.mark.slow
def test_real_conversations_with_pictures(cli, tiny, tmp_path):
    assert (
        cli("capacity", "-m", tiny, "--pictures", "--only", 2, "--seconds", 8, "--json", tmp_path / "out.json")[0] == 0
    )
    figures = json.loads((tmp_path / "out.json").read_text())
    (trial,) = figures["trials"]
    assert (trial["seconds"] >= 16, trial["speech_s"] > 2, "vpm" in figures["engine"]["stages"]) == (True, True, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--pictures", "--no-vision"], "needs a model that sees"),
        (["--seconds", 0], "from 1 up"),
        (["--only", 3, "--conversations", 2], "more than the 2"),
        (["--only", 999], "conversations should be less than or equal to 256"),
        (["--plot", "absent/plot.svg"], "cannot write"),
        (["--plot", "both", "--json", "both"], "of their own"),
        (["--config", "my.toml", "--json", "my.toml"], "is an input"),
        (["--input", "absent.wav"], "absent.wav"),
    ],
)
def test_a_bad_request_is_refused_before_anything_loads(refused, words, cause):
    assert cause in refused("capacity", *words)


def test_seats_fit_in_what_the_weights_leave(cli, tiny, monkeypatch):
    def model(**settings):
        return find_model(Settings(model=tiny, device="cpu", **settings))

    llm = model().bundle.llm
    position = 2 * 2 * llm.count("blk.") * llm.shape("blk.0.attn_k.weight")[0]
    seat = memory.seat_bytes(model())["cpu"]
    assert seat - memory.seat_bytes(model(context=96))["cpu"] == 4000 * position
    weights = memory.weight_bytes(model())["cpu"]
    assert (
        memory.weight_bytes(model(llm_quant="int4"))["cpu"]
        < memory.weight_bytes(model(llm_quant="int8"))["cpu"]
        < weights
    )
    monkeypatch.setattr(memory, "free_bytes", lambda *_: weights + memory.WORKING_BYTES + 6 * seat - 1)
    assert "and 5 fit" in cli("doctor", "-m", tiny, "--device", "cpu")[1]


@pytest.mark.parametrize(
    ("flags", "fixed", "value_bytes"), [("avx avx2", None, 2), ("avx avx2", True, 4), ("sse2 avx", None, 4)]
)
def test_f16_weights_count_as_the_torch_backend_holds_them(tiny, tmp_path, monkeypatch, flags, fixed, value_bytes):
    model = find_model(Settings(model=tiny, backend="torch", device="cpu", fixed_shapes=fixed))
    matrices = [info for name, info in model.bundle.llm.tensors.items() if len(info.shape) == 2 and "embd" not in name]
    monkeypatch.setattr(memory, "CPU_INFO", tmp_path / "cpuinfo")
    memory.CPU_INFO.write_text(f"flags\t\t: {flags}\n")
    assert memory.weight_bytes(model, {"llm": "cpu"})["cpu"] == value_bytes * sum(info.nbytes // 2 for info in matrices)


@pytest.mark.parametrize(("limit", "held"), [("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")])
def test_what_a_container_holds_already_is_not_free(tmp_path, limit, held):
    path = tmp_path / "fs/cgroup" / limit
    path.parent.mkdir(parents=True)
    path.write_text("10000\n")
    path.with_name("memory.stat").write_text(f"file 2000\n{held} 7000\n")
    assert memory.free_bytes("cpu", tmp_path) == 3000
