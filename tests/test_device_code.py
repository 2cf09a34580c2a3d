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
from omni_pipeline.backends.builtin.seat_caches import batch_sizes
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

    def pool(self):
        return self.shared_pool or id(self)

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
    def capture(graph, pool, stream, capture_error_mode):
        graph.shared_pool = pool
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


@pytest.mark.parametrize(("drive", "replays"), [(vision, [2]), (audio, [4]), (flow, [8]), (vocoder, [1, 2])])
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


SLOW = pytest.mark.slow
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


def test_a_graph_is_replayed_from_the_state_before_its_check(graphs, caplog):
    counter = Counter()
    flags, codes, nothing, values = counter.function(np.array([2, 3]), counter.arguments[1])
    assert (flags.tolist(), codes.tolist(), nothing) == ([False, True, False], [12, 23], None)
    assert (codes.dtype, values.dtype) == (np.int64, np.float32)
    assert np.array_equal(values, noise(3, 2).T.astype(np.float16))
    assert (counter.runs, graphs[0].replays, caplog.text) == (2, 2, "")


@pytest.mark.parametrize(("drift", "cause"), [("values", "results"), ("codes", "results"), ("state", "state")])
def test_a_graph_that_differs_is_named_and_runs_eagerly(graphs, caplog, drift, cause):
    counter = Counter(drift)
    assert "the graph of the counter for ([2],)" in caplog.text
    assert f"other {cause} than the plain path" in caplog.text
    counter.function(*counter.arguments)
    assert (counter.total.tolist(), counter.runs, graphs[0].replays) == ([11, 22], 3, 1)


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


def test_a_few_batch_sizes_are_captured():
    assert [batch_sizes(seats) for seats in (1, 2, 3, 8, 12)] == [
        [1],
        [1, 2],
        [1, 2, 3],
        [1, 2, 4, 8],
        [1, 2, 4, 8, 12],
    ]


# Which seats have work in each call. Three of four are padded with the fourth, which is then in the middle of its own.
CALLS = [(2,), (2, 0), (3, 2, 0), (1, 0, 3), (0, 1, 2, 3), (1, 2), (3, 1, 2)]
NEIGHBOURS = [np.nan, 1e30, -1]  # factors on their input


def seconds(seat):
    return [AudioChunk(seat, noise(4, 7, 80, 102 + 2 * min(n, 1))[seat, n], min(n, 1)) for n in range(7)]


def windows(seat):
    """Seats start at different places in a turn's sizes, so a call has unlike ones."""
    return [each._replace(noise=each.noise + seat / 9) for each in turn(seat, 50 * seat)[seat % 2 :]]


def through_calls(run, work, spoil=lambda item: item):
    """Each seat's results. The input of all but seat 2 is spoiled."""
    waiting, results = [iter(work(seat)) for seat in range(4)], [[] for _ in range(4)]
    for seats in CALLS:
        items = [next(waiting[seat]) for seat in seats]
        batch = run([item if item.seat == 2 else spoil(item) for item in items])
        for seat, result in zip(seats, batch, strict=True):
            results[seat].append(result)
    return results


def check_batches(module, run, work, field):
    def cleared():
        for seat in range(4):
            module.clear(seat)
        return run

    together = through_calls(run, work)
    for factor in NEIGHBOURS:

        def spoil(item, factor=factor):
            return item._replace(**{field: getattr(item, field) * np.float32(factor)})

        spoiled = through_calls(cleared(), work, spoil)
        assert all(map(np.array_equal, spoiled[2], together[2]))
        assert not np.allclose(spoiled[0][0], together[0][0])
    cleared()
    for seat, results in enumerate(together):
        assert error(results, [run([item])[0] for item in work(seat)[: len(results)]]) < 1e-5


@pytest.mark.parametrize("target", ["tuned", *(pytest.param(each, marks=SLOW) for each in ("fixed", "captured"))])
def test_audio_seats_in_a_batch_give_what_they_give_alone_whatever_their_neighbours_hear(tiny, graphs, target):
    encoder = Apm(Bundle(tiny)["audio"], TARGETS[target], seats=4)
    check_batches(encoder, encoder.stream, seconds, "mel")
    assert [graph.replays > 1 for graph in graphs] == [True] * 3 * TARGETS[target].capture


def test_a_full_audio_seat_can_pad_a_batch(tiny, graphs):
    encoder = Apm(Bundle(tiny)["audio"], TARGETS["captured"], seats=4)
    for _ in range(30):
        encoder.stream([seconds(3)[1]])
    batch = encoder.stream([seconds(seat)[0] for seat in range(3)])
    encoder.clear(0)
    assert error(batch[:1], encoder.stream([seconds(0)[0]])) < 1e-5


@pytest.mark.parametrize("target", ["tuned", "fixed", pytest.param("captured", marks=SLOW)])
def test_flow_seats_in_a_batch_give_what_they_give_alone_whatever_their_neighbours_say(tiny, voices, graphs, target):
    module = TorchFlow(Bundle(tiny), TARGETS[target], seats=4)
    module.use(1, voices["long"])
    module.use(2, voices["short"])
    check_batches(module, module.run, windows, "noise")
    assert [graph.replays > 1 for graph in graphs[3:]] == [True] * 3 * TARGETS[target].capture


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.overloadpacket.__name__ in ("addmm", "mm", "_linear_pointwise", "linear_dynamic_fp16")
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("target", ["tuned", "fixed"])
def test_a_batch_is_one_pass_over_the_weights(tiny, target):
    bundle = Bundle(tiny)
    encoder, module = Apm(bundle["audio"], TARGETS[target], 3), TorchFlow(bundle, TARGETS[target], 3)
    for run, work in ((encoder.stream, seconds), (module.run, windows)):
        with Products() as one:
            run([work(0)[0]])
        with Products() as three:
            run([work(seat)[1] for seat in range(3)])
        assert three.count == one.count > 0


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

    assert error(first + second, alone) < 1e-5
    # Fixed shapes pad both seats to the longer voice, which changes the rounding.
    assert error(again, alone[: len(ours)]) <= (1e-5 if target.fixed else 0)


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
