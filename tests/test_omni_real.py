"""The omni backend on a real llama.cpp-omni build: OMNI_ROOT names the tree, built in its `build` folder.

The build's ggml cannot share pytest's process with the builtin one, so each test works in a child.
"""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import REPLY, converse, loud, only, quiet, speech_of, text_of

from omni_pipeline import Frame, Interrupted, Message, OmniError, Settings, Speech, Text, open_engine
from omni_pipeline.backends import open_backend
from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.backends.omni.report import report_build
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.interfaces import CodeWindow
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.runtime.placement import Placement, allowed_cpus

TREE = os.environ.get("OMNI_ROOT")
TURN = (Frame(loud(1), (np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8),)), loud(2), quiet(5))
CPU = Placement(threads=min(len(allowed_cpus()), 8))

pytestmark = pytest.mark.skipif(not TREE, reason="needs OMNI_ROOT to name a built llama.cpp-omni tree")


@pytest.fixture
def settings(small):
    return Settings(model=small, backend="omni", omni_root=TREE, device="cpu")


def in_child(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def error(got, want):
    return np.max(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1))


def conversations(settings):
    with open_engine(settings.changed({"stages.tts.queue": 16})) as engine:
        first = converse(engine, *TURN)
        cut = converse(engine, quiet(4), Frame(quiet(1), force_listen=True), quiet(4))
        again = converse(engine, *TURN)
    with open_engine(settings.changed({"stages.tts.queue": 1})) as engine:
        return first, cut, again, converse(engine, *TURN)


def test_the_script_through_an_interruption_a_second_conversation_and_both_depths(settings):
    first, cut, again, lockstep = in_child(conversations, settings)
    assert (text_of(first), len(speech_of(first))) == (REPLY, 960 * 103)
    assert speech_of(first).std() > 0.01
    (at,) = (index for index, event in enumerate(cut) if isinstance(event, Interrupted))
    assert text_of(cut) == "Hello there, friend" + REPLY
    assert ({event.turn for event in only(Speech, cut[at:])}, len(speech_of(cut[at:]))) == ({1}, 960 * 103)
    assert np.array_equal(speech_of(again), speech_of(first))
    assert np.array_equal(speech_of(lockstep), speech_of(first))


def chats(settings):
    with open_engine(settings.changed({"vision": False, "micro_batch": 16})) as engine:
        replies = []
        for _ in range(2):  # the second keeps the prompt's cache and forgets the rest
            with engine.chat() as chat:
                chat.ask([Message("user", [loud(1.25), "What is this?"])])
                chat.end()
                replies.append(list(chat.events()))
        return replies


def test_chat(settings):
    replies = in_child(chats, settings)
    for events in replies:
        assert "".join(event.text for event in only(Text, events)) == "That was my entire reply!"
        assert len(speech_of(events)) == 960 * 43


def mixed(settings):
    builtin = {f"stages.{name}.backend": "builtin" for name in ("apm", "flow", "vocoder")}
    with open_engine(settings.changed(builtin)) as engine:
        maps = Path("/proc/self/maps").read_text().splitlines()
        return converse(engine, *TURN), {Path(line.split(None, 5)[5]).parent for line in maps if "/libggml" in line}


def test_its_llm_with_our_token2wav_and_one_ggml(settings):
    events, folders = in_child(mixed, settings)
    assert (text_of(events), len(speech_of(events))) == (REPLY, 960 * 103)
    assert folders == {Path(TREE, "build/bin").resolve()}


def test_the_conformance_cases_that_it_can_meet(shared, small):
    command = [sys.executable, shared / "conformance/check.py", small, "--only", "llm", "llm_window", "tts", "vpm"]
    command += ["vpm_sliced", "--", "--backend", "omni", "--omni-root", TREE, "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "5 passed, 0 failed" in done.stdout, done.stdout


def first_windows(settings, case):
    bundle = Bundle(settings.model)
    flow = open_backend(settings, Minicpm.sources).flow(bundle, CPU)
    window = CodeWindow(0, case["tokens_0"].tolist(), case["noise_0"], final=False)
    mels = flow.run([window])
    for restart in (lambda: flow.clear(0), lambda: flow.use(0, bundle["prompt_cache"])):
        flow.run([CodeWindow(0, case["tokens_4"].tolist(), case["noise_4"], final=True)])
        restart()
        mels += flow.run([window])
    return mels


def test_the_flows_first_window_is_the_makers_from_our_noise_and_after_a_restart(settings, shared):
    case, want = (dict(np.load(shared / f"conformance/cases/flow.{side}.npz")) for side in ("in", "out"))
    first, *restarted = in_child(first_windows, settings, case)
    assert error(first, want["mel_0"]) < 0.002
    assert all(np.array_equal(mel, first) for mel in restarted)


def both_vocoders(settings, case):
    bundle, window = Bundle(settings.model), (case["mel_0"], case["noise_0"])
    ours, source = BuiltinBackend(settings).vocoder(bundle, CPU).run(*window, np.empty(0, np.float32))
    return open_backend(settings, Minicpm.sources).vocoder(bundle, CPU).run(*window, source)[0], ours


def test_its_vocoder_equals_ours_on_the_same_source_signal(settings, shared):
    case = dict(np.load(shared / "conformance/cases/vocoder.in.npz"))
    assert error(*in_child(both_vocoders, settings, case)) < 1e-4


def overfill(settings):
    audio = open_backend(settings, Minicpm.sources).audio(Bundle(settings.model), CPU)
    audio._call("encode", np.zeros((80, 4000), np.float32), np.empty((400, 4096), np.float32))  # its graph throws


def feed_past_the_context(settings):
    llm, _ = open_backend(settings.changed({"context": 256}), Minicpm.sources).llm(Bundle(settings.model).llm, CPU)
    llm.step([Feed(0, [0] * 257)])


def test_a_native_failure_becomes_an_error(settings):
    with pytest.raises(OmniError, match=r"llama\.cpp-omni: Position encoding buffer overflow"):
        in_child(overfill, settings)
    with pytest.raises(OmniError, match=r"llama\.cpp-omni: cannot decode"):
        in_child(feed_past_the_context, settings)


def test_the_report():
    assert "CPU (" in report_build(Settings(omni_root=TREE))["devices"]
