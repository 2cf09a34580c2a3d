"""`verify`: each module on its device and on the CPU, with the user's weights, so that fast nonsense shows."""

from __future__ import annotations

import argparse
import math
import threading
import time
from concurrent.futures import Future

from omni_pipeline.commands.options import add_settings, read_settings
from omni_pipeline.conformance.probes import PROBES, Arrays, probe, probed_model
from omni_pipeline.conformance.trials import trial, worst_error
from omni_pipeline.engine.engine import share_process
from omni_pipeline.errors import OmniError, StageError
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.settings import Settings
from omni_pipeline.text import one_line

# Rounding to F16 in every layer stays well below this, and a wrong kernel lands near 1.
_LIMIT = 0.05
# The CPU's side is computed with these at their defaults, so that they are verified too.
_PLAIN = {"flash_attention", "kv_cache", "micro_batch", "precision", "fixed_shapes", "graph_capture"}


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=PROBES, metavar="MODULE", help=f"of {', '.join(PROBES)}")
    add_settings(parser, conversation=False)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    tried = probed_model(settings, args.only, "verify")
    tried.check()
    modules = [name for name in PROBES if name in tried.stages]
    devices = {name: placement.device for name, placement in tried.placements.items()}
    if settings.device == "auto" and set(devices.values()) == {"cpu"}:
        raise OmniError("verify found no device to compare with the CPU; `omni-pipeline doctor` says why")
    on_cpu = Settings().model_dump(include=_PLAIN) | {f"stages.{name}.device": "cpu" for name in modules}
    plain = probed_model(settings.changed(on_cpu), modules, "verify")
    share_process()

    print(f"{'module':9}{'device':8}{'error':>9}  {'in':12}{'device s':>9}{'CPU s':>7}  (limit {_LIMIT})", flush=True)
    wrong = []
    for name in modules:
        inputs = trial(name, tried.bundle, settings.seed)
        try:
            got, device_s = _timed(tried, name, inputs)
            wanted, cpu_s = _timed(plain, name, inputs)
        except OmniError as failure:
            error = math.inf
            row = f"{'-':>9}  FAILED: {one_line(str(failure))}"
        else:
            error, array = worst_error(got, wanted)
            row = f"{error:9.5f}  {array:12}{device_s:9.1f}{cpu_s:7.1f}  {'ok' if error <= _LIMIT else 'WRONG'}"
        print(f"{name:9}{devices[name]:8}{row}", flush=True)
        if error > _LIMIT:
            wrong.append(name)
    if wrong:
        advice = (
            "try flash_attention=false for a decoder and precision=float32 for the others, or stages.NAME.device=cpu"
        )
        raise OmniError(f"{', '.join(wrong)} did not agree with the CPU: {advice}")
    print(f"all {len(modules)} agree with the CPU; the times include loading")
    return 0


def _timed(model: Minicpm, name: str, inputs: Arrays) -> tuple[Arrays, float]:
    """On a new thread, as in a conversation: a pinning or a binding must not carry over to the next module."""
    result: Future[Arrays] = Future()

    def work() -> None:
        try:
            result.set_result(probe(model, name, inputs))
        except Exception as error:
            result.set_exception(error if isinstance(error, OmniError) else StageError(name, 0, error))

    began = time.perf_counter()
    thread = threading.Thread(target=work, name=f"omni-{name}", daemon=True)
    thread.start()
    thread.join()
    return result.result(), time.perf_counter() - began
