"""What one speaking second asks of the host with `--backend torch`: launches, waits, and time between them.

It runs the device's code on the CPU, and takes a step for a replay if start-up would have captured its shapes.
While the host is timed, each step returns its last results at once, since a card's work would not load the CPU.
Only the eager count depends on the number of layers, so the `bench` bundle gives the other figures of the full model.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_pipeline import Settings
from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.backends.builtin.device_function import DeviceFunction, _signature
from omni_pipeline.backends.builtin.packing import Results
from omni_pipeline.engine.engine import share_process
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.llm.seat import Seat
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.minicpm.bundle import MEL_BINS, Bundle
from omni_pipeline.minicpm.interfaces import CodeWindow
from omni_pipeline.minicpm.samplers import TokenSampler
from omni_pipeline.minicpm.speaker import Speaker
from omni_pipeline.minicpm.token2wav import WINDOW_CODES, WaveStream, mel_frames
from omni_pipeline.recipes import require_minicpm
from omni_pipeline.runtime.batch import alone
from omni_pipeline.settings import Sampling

Second = Callable[[], object]
_WORDS = 6  # with the decision to speak, seven passes after the unit's own
_FRAMES = mel_frames(WINDOW_CODES, final=False)
_RNG = np.random.default_rng(0)


@dataclass
class Counts:
    eager: int = 0  # operators, were nothing captured
    launches: int = 0  # replays, and the operators outside them; copies too
    waits: int = 0
    host_ms: float = 0


class Meter(TorchDispatchMode):
    """Stands between each `DeviceFunction` and its work. Operators are counted only while it is entered."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counts()
        self.device_s = 0.0
        self._shapes: dict[DeviceFunction, set[Hashable]] = {}
        self._results: dict[tuple[DeviceFunction, Hashable], Results] = {}
        self._in_step = self._in_graph = self._timing = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if self._in_step and not operator.is_view and name != "_unsafe_view":
            self.counts.eager += 1
            self.counts.launches += not self._in_graph
            self.counts.waits += name in ("_local_scalar_dense", "nonzero")
        return operator(*args, **kwargs or {})

    def patches(self) -> Iterator[Any]:
        run, read, target = DeviceFunction._run, Results.read, BuiltinBackend._target

        def note_shapes(function: DeviceFunction, examples: Iterable[Sequence[Any]], *_: Any, **__: Any) -> None:
            self._shapes[function] = {_signature(tree_leaves(each)) for each in examples}

        def counted_run(function: DeviceFunction, block: Tensor, arguments: Sequence[Any]) -> Any:
            """In place of this, a card has one upload and one replay."""
            began = time.perf_counter()
            signature = _signature(tree_leaves(arguments))
            self._in_graph = signature in self._shapes.get(function, ())
            self.counts.launches += 2 * self._in_graph
            self._in_step = True
            if not self._timing or (function, signature) not in self._results:
                self._results[function, signature] = run(function, block, arguments)
            self._in_step = False
            self.device_s += time.perf_counter() - began
            return self._results[function, signature]

        def counted_read(results: Results) -> Any:
            self.counts.launches += 1
            self.counts.waits += 1
            return read(results)

        yield patch.object(BuiltinBackend, "_target", lambda *args: replace(target(*args), capture=True))
        yield patch.object(DeviceFunction, "capture", note_shapes)
        yield patch.object(DeviceFunction, "_run", counted_run)
        yield patch.object(Results, "read", counted_read)

    def measure(self, second: Second, rounds: int) -> Counts:
        second()  # a turn's first has shapes of its own
        self.counts = Counts()
        with self:
            second()
        counts, times = replace(self.counts), []
        self._timing = True
        for _ in range(rounds):
            self.device_s = 0
            began = time.perf_counter()
            second()
            times.append(time.perf_counter() - began - self.device_s)
        self._timing = False
        return replace(counts, host_ms=1000 * statistics.median(times))


def vpm(module: Any, bundle: Bundle) -> Second:
    picture = _RNG.integers(0, 256, (960, 540, 3), np.uint8)
    return lambda: [module.sight.encode(tile) for tile in module.sight.tiles(picture, 1)]


def apm(module: Any, bundle: Bundle) -> Second:
    hearing, sound = module.hearing(0), _RNG.standard_normal(INPUT_RATE, np.float32) / 20
    return lambda: alone(hearing.second(sound))


def llm(module: Any, bundle: Bundle) -> Second:
    seat = Seat(module.decoder, 0)
    sample = TokenSampler(Sampling(), Vocabulary(bundle.llm), [], _RNG)
    unit = [*range(5), *bundle.llm.rows("token_embd.weight", range(74))]

    def second() -> None:
        output = alone(seat.feed(unit))
        for _ in range(1 + _WORDS):
            output = alone(seat.feed([sample(output.logits)], hidden=True))
        sample(output.logits)

    return second


def tts(module: Any, bundle: Bundle) -> Second:
    speaker = Speaker(Seat(module.decoder, 0), module.conditioner, _RNG)
    hidden = list(bundle.llm.rows("token_embd.weight", range(_WORDS)))
    return lambda: alone(speaker.speak(module.conditioner(range(_WORDS), hidden), last=False, sampling=Sampling()))


def flow(module: Any, bundle: Bundle) -> Second:
    shape = (MEL_BINS, _FRAMES)
    return lambda: module.flow.run([CodeWindow(0, [0] * WINDOW_CODES, _RNG.standard_normal(shape, np.float32), False)])


def vocoder(module: Any, bundle: Bundle) -> Second:
    stream, mel = WaveStream(module.vocoder), np.full((MEL_BINS, _FRAMES), -4, np.float32)
    return lambda: stream.push(mel, _RNG.standard_normal(stream.noise_shape(mel), np.float32), final=False)


def _print(name: str, counts: Counts) -> None:
    print(f"{name:9}{counts.eager:7}{counts.launches:10}{counts.waits:7}{counts.host_ms:9.1f}", flush=True)


def main() -> None:
    stages = {each.__name__: each for each in (vpm, apm, llm, tts, flow, vocoder)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the LLM file of a bundle")
    parser.add_argument("--only", nargs="+", choices=stages, default=list(stages))
    parser.add_argument("--rounds", type=int, default=9, help="the host's time is their median")
    parser.add_argument("--precision", default="float32", help="float16 adds casts, and is slow on most CPUs")
    args = parser.parse_args()
    settings = Settings(model=args.model, backend="torch", device="cpu", fixed_shapes=True, precision=args.precision)
    model = require_minicpm(settings, "this benchmark")
    share_process()

    meter, rows = Meter(), []
    print(f"{'':9}{'eager':>7}{'launches':>10}{'waits':>7}{'host ms':>9}")
    with ExitStack() as stack:
        for each in meter.patches():
            stack.enter_context(each)
        for name in args.only:
            module = model.loader(name)(model.placements[name])
            rows.append(meter.measure(stages[name](module, model.bundle), args.rounds))
            module.close()
            _print(name, rows[-1])
    _print("total", Counts(*map(sum, zip(*map(astuple, rows), strict=True))))


if __name__ == "__main__":
    main()
