"""Operator launches and waits for the device in one step of each torch module: the device's code, run on the CPU.

With graph capture, a step's launches become one replay and its uploads.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from omni_pipeline import Settings
from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.interfaces import AudioChunk, CodeWindow
from omni_pipeline.runtime.placement import Placement


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not operator.is_view and operator.overloadpacket.__name__ != "_unsafe_view":
            self.count += 1
        return operator(*args, **kwargs or {})


class Waits(TorchFunctionMode):
    """Calls that need a value on the host, and so wait for the device."""

    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__index__"):
            self.count += 1
        return function(*args, **kwargs or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the LLM file of a bundle")
    parser.add_argument("--precision", default="float16", help="a CPU without float16 takes minutes over the default")
    args = parser.parse_args()
    backend = BuiltinBackend(Settings(fixed_shapes=True, precision=args.precision))
    parts = Bundle(args.model), Placement()

    def zeros(*shape: int) -> Any:
        return np.zeros(shape, np.float32)

    steps: dict[str, tuple[Callable[..., Any], Callable[[Any], object]]] = {
        "VPM": (backend.vision, lambda module: module.encode(zeros(3, 448, 448))),
        "APM": (backend.audio, lambda module: module.stream([AudioChunk(0, zeros(80, 104), 1)])),
        "flow": (backend.flow, lambda module: module.run([CodeWindow(0, [0] * 28, zeros(80, 50), final=False)])),
        "vocoder": (backend.vocoder, lambda module: module.run(zeros(80, 58), zeros(58 * 480, 9), zeros(0))),
    }
    print(f"{'':10}{'launches':>10}{'waits':>7}")
    for name, (load, step) in steps.items():
        module = load(*parts)
        with Launches() as launches, Waits() as waits:  # type: ignore[no-untyped-call]
            step(module)
        print(f"{name:10}{launches.count:10}{waits.count:7}", flush=True)


if __name__ == "__main__":
    main()
