"""The code that devices run, on the CPU: fixed shapes, float16, and capture against a double of the graph API."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_pipeline import Settings
from omni_pipeline.backends.builtin import BuiltinBackend, dit_torch
from omni_pipeline.backends.builtin.device_function import DeviceFunction
from omni_pipeline.backends.builtin.flow import TorchFlow, prompt_state
from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.builtin.whisper import Apm
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.interfaces import AudioChunk, CodeWindow
from omni_pipeline.minicpm.token2wav import mel_frames
from omni_pipeline.minicpm.voice_file import write_voice
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile

WAITS_FOR_THE_DEVICE = ("_local_scalar_dense", "nonzero", "lift_fresh")  # the last brings a tensor from the host


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def vision(encoder):
    return [encoder.encode(noise(3, 14 * rows, 14 * columns)) for rows, columns in ((4, 7), (6, 2))]


def audio(encoder):
    outputs = [encoder.stream([AudioChunk(0, noise(80, 102 + 2 * lead), lead)])[0] for lead in (0, 1, 1)]
    encoder.clear(0)
    return outputs + encoder.stream([AudioChunk(0, noise(80, 104), 1)])


def turn(seat=0, first_code=0):
    """Windows enough for every cache to drop rows."""
    sizes = [(12, False), *[(28, False)] * 4, (9, False), (27, True)]
    return [
        CodeWindow(seat, range(first_code, first_code + n), noise(80, mel_frames(n, final)), final)
        for n, final in sizes
    ]


def flow(module):
    outputs = [module.run([window])[0] for window in turn()]
    module.clear(0)
    return outputs + module.run([CodeWindow(0, [7] * 3, noise(80, 6), final=True)])


def vocoder(module):
    return [module.run(noise(80, frames), noise(480 * frames, 9), noise(3840) / 10)[0] for frames in (50, 58, 58, 20)]


def outputs(drive, tiny, **settings):
    return drive(getattr(BuiltinBackend(Settings(**settings)), drive.__name__)(Bundle(tiny), Placement()))


def error(got, wanted):
    return np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, wanted, strict=True)])


class Graph(TorchDispatchMode):
    """Like the real ones, it replays the recorded operators on the recorded memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in WAITS_FOR_THE_DEVICE:
            raise RuntimeError(f"{operator} is not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    captured, target = [], BuiltinBackend._target

    @contextmanager
    def capture(graph, stream, capture_error_mode):
        captured.append(graph)
        with graph:
            yield

    monkeypatch.setattr(torch.cpu, "CPUGraph", Graph, raising=False)
    monkeypatch.setattr(torch.cpu, "graph", capture, raising=False)
    monkeypatch.setattr(BuiltinBackend, "_target", lambda *args: replace(target(*args), capture=target(*args).fixed))
    return captured


@pytest.mark.parametrize("drive", [vision, audio, flow, vocoder])
@pytest.mark.parametrize(("precision", "limit"), [("float32", 1e-4), ("float16", 5e-3)])
def test_fixed_shapes_give_the_cpus_results(tiny, drive, precision, limit):
    assert error(outputs(drive, tiny, fixed_shapes=True, precision=precision), outputs(drive, tiny)) < limit


@pytest.mark.parametrize(("drive", "replays"), [(vision, [2]), (audio, [1, 3]), (flow, [8]), (vocoder, [1, 2])])
def test_a_replayed_graph_gives_the_eager_result(tiny, graphs, drive, replays):
    assert error(outputs(drive, tiny, fixed_shapes=True), outputs(drive, tiny)) < 1e-4
    assert [graph.replays - 1 for graph in graphs] == replays  # the first is its check


def test_a_capture_that_fails_is_named_and_runs_eagerly(tiny, graphs, monkeypatch, caplog):
    monkeypatch.setattr(dit_torch, "mish", lambda x: torch.nn.functional.mish(x) + 0 * x.sum().item())
    assert error(outputs(flow, tiny, fixed_shapes=True), outputs(flow, tiny)) < 1e-4
    assert "the graph of the flow" in caplog.text
    assert "could not be captured" in caplog.text
    assert not any(graph.replays for graph in graphs)


@pytest.mark.parametrize("fixed", [False, True])
def test_nan_in_one_turn_does_not_reach_the_next(tiny, fixed):
    module = BuiltinBackend(Settings(fixed_shapes=fixed)).flow(Bundle(tiny), Placement())
    for _ in range(4):
        module.run([CodeWindow(0, [7] * 28, np.full((80, 50), np.nan, np.float32), final=False)])
    module.clear(0)
    assert error(flow(module), outputs(flow, tiny)) < 1e-4


CPU = Target(torch.device("cpu"))
TARGETS = {"tuned": CPU, "fixed": replace(CPU, fixed=True), "captured": replace(CPU, fixed=True, capture=True)}


class Counter:
    """A step with state, and results of several types. `drift` is Python that a replay would not run."""

    def __init__(self, drift=None):
        self.total, self.unread = torch.tensor([10, 20]), torch.zeros(2)
        self.drift, self.runs = drift, 0
        self.function = DeviceFunction(self.step, TARGETS["captured"], "the counter")
        self.arguments = np.array([1, 2]), (np.array([True, False, True]), noise(3, 2).T)
        self.function.capture([self.arguments], state=[self.total, self.unread])

    def step(self, stride, pair):
        self.runs += 1
        self.total += stride
        self.unread += self.runs if self.drift == "state" else 1
        codes = self.total + (self.runs if self.drift == "codes" else 0)
        values = (pair[1] * (self.runs if self.drift == "values" else 1)).half()
        return ~pair[0], codes, None, values


def test_a_graph_is_replayed_several_times_from_the_state_before_its_check(graphs, caplog):
    counter = Counter()
    flags, codes, nothing, values = counter.function.launch(np.array([2, 3]), counter.arguments[1], times=3).read()
    assert (flags.tolist(), codes.tolist(), nothing) == ([False, True, False], [16, 29], None)
    assert (codes.dtype, values.dtype) == (np.int64, np.float32)
    assert np.array_equal(values, noise(3, 2).T.astype(np.float16))
    assert (counter.runs, graphs[0].replays, caplog.text) == (2, 4, "")


@pytest.mark.parametrize(("drift", "cause"), [("values", "results"), ("codes", "results"), ("state", "state")])
def test_a_graph_that_differs_is_named_and_runs_eagerly(graphs, caplog, drift, cause):
    counter = Counter(drift)
    assert "the graph of the counter for ([2],)" in caplog.text
    assert f"other {cause} than the plain path" in caplog.text
    counter.function.launch(*counter.arguments, times=2)
    assert (counter.total.tolist(), counter.runs, graphs[0].replays) == ([12, 24], 4, 1)


def test_a_graph_that_replays_nothing_is_not_trusted(graphs, caplog, monkeypatch):
    monkeypatch.setattr(Graph, "replay", lambda _: None)
    DeviceFunction(torch.neg, TARGETS["captured"], "the negation").capture([(noise(2),)])
    assert "other results" in caplog.text


@pytest.fixture(scope="module")
def voices(tiny, tmp_path_factory):
    """One that is shorter than the bundle's 120 frames, and one that is longer."""
    bundle, files = Bundle(tiny), {}
    for name, frames in (("short", 60), ("long", 180)):
        path = tmp_path_factory.mktemp("voices") / f"{name}.gguf"
        inputs = range(frames // 2 + 3), noise(frames, 192)[0], noise(80, frames) - 4, noise(80, frames)
        write_voice(path, bundle, bundle.ode_steps, prompt_state(bundle, CPU, bundle.ode_steps, *inputs))
        files[name] = GgufFile(path)
    return files


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_two_audio_seats_each_give_what_they_give_alone(tiny, graphs, target):
    file = Bundle(tiny)["audio"]
    mels = noise(2, 3, 80, 104)
    alone = []
    for stream in mels:
        encoder = Apm(file, target)
        alone.append([encoder.stream([AudioChunk(0, mel, 1)])[0] for mel in stream])

    encoder = Apm(file, target, seats=2)
    first = encoder.stream([AudioChunk(1, mels[0, 0] * np.nan, 1), AudioChunk(0, mels[0, 0], 1)])[1:]
    encoder.clear(1)
    second = encoder.stream([AudioChunk(1, mels[1, 0], 1)])
    for index in (1, 2):
        one, other = encoder.stream([AudioChunk(seat, mels[seat, index], 1) for seat in (0, 1)])
        first.append(one)
        second.append(other)
    assert np.array_equal([first, second], alone)


@pytest.mark.parametrize("voice", ["short", "long"])
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_two_flow_seats_with_their_own_voices_each_give_what_they_give_alone(tiny, voices, graphs, target, voice):
    bundle = Bundle(tiny)
    own, other = TorchFlow(bundle, target), TorchFlow(Bundle(tiny, voices[voice].path), target)
    alone = [own.run([window])[0] for window in turn()] + [other.run([window])[0] for window in turn(first_code=99)]

    module = TorchFlow(bundle, target, seats=2)
    ours, theirs = turn(seat=0), turn(seat=1, first_code=99)
    first = [module.run([window._replace(seat=1, noise=window.noise * np.nan), window])[1] for window in ours[:4]]
    captures = len(graphs)
    module.use(1, voices[voice])  # in the middle of the other seat's turn
    assert len(graphs) - captures == (2 if target.capture and voice == "long" else 0)
    second = []
    for windows in zip(ours[4:], theirs, strict=False):
        one, another = module.run(windows)
        first.append(one)
        second.append(another)
    module.clear(0)
    second += [module.run([window])[0] for window in theirs[len(second) :]]
    module.use(1, bundle["prompt_cache"])
    again = [module.run([window._replace(seat=1)])[0] for window in ours]

    # Fixed shapes pad both seats to the longer voice, which changes the rounding.
    assert error(first + second + again, alone + alone[: len(ours)]) <= (1e-5 if target.fixed else 0)


def test_a_new_prompt_cache_has_the_layout_of_the_bundles(tiny):
    bundle = Bundle(tiny)
    official = {name: bundle["prompt_cache"].floats(name) for name in bundle["prompt_cache"].tensors}
    frames = official["prompt_cache.conformer_att_cache"].shape[2]
    made = prompt_state(
        bundle, CPU, bundle.ode_steps, range(frames // 2 + 3), noise(192), noise(80, frames), noise(80, frames)
    )
    assert {f"prompt_cache.{name}": each.shape for name, each in made._asdict().items()} == {
        name: each.shape for name, each in official.items()
    }
