"""`verify`: each module on its device and on the CPU, with the user's weights, so that fast nonsense shows."""

from __future__ import annotations

import argparse
import threading
import time
from concurrent.futures import Future

from omni_pipeline.backends import backend_of
from omni_pipeline.commands.options import add_settings, read_settings
from omni_pipeline.conformance.probes import PROBES, Arrays, probe, probed_model
from omni_pipeline.conformance.trials import trial, worst_error
from omni_pipeline.engine.engine import share_process
from omni_pipeline.errors import OmniError
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.settings import Settings
from omni_pipeline.text import one_line

# Rounding to F16 in every layer stays well below this, and a wrong kernel lands near 1.
_LIMIT = 0.05
# With quantised weights, llama.cpp also rounds the activations, and not alike on a CPU and a card.
_QUANTISED_LIMIT = 0.2
# The CPU's side is computed with these at their defaults, so that they are verified too.
_PLAIN = {"flash_attention", "kv_cache", "micro_batch", "precision", "fixed_shapes", "graph_capture", "tensor_parallel"}
_SAME = "both sides are the same code on the CPU"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=PROBES, metavar="MODULE", help=f"of {', '.join(PROBES)}")
    add_settings(parser, conversation=False, voice=True)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    tried = probed_model(settings, args.only, "verify")
    tried.check()
    modules = [name for name in PROBES if name in tried.stages]
    devices = {name: placement.device for name, placement in tried.placements.items()}
    compared = [name for name in modules if devices[name] != "cpu" or _differs(settings, name)]
    if settings.device == "auto" and set(devices.values()) == {"cpu"}:
        raise OmniError("verify found no device to compare with the CPU; `omni-pipeline doctor` says why")
    on_cpu = Settings().model_dump(include=_PLAIN) | {f"stages.{name}.device": "cpu" for name in modules}
    references = dict.fromkeys(compared, probed_model(settings.changed(on_cpu), modules, "verify"))
    if "vocoder" in modules and "vocoder" not in compared and _is_beside_a_card(settings):
        # It runs on onnxruntime. Fixed shapes put the other side on torch, which shares no kernel with that.
        references["vocoder"] = probed_model(settings.changed(on_cpu | {"fixed_shapes": True}), ["vocoder"], "verify")
    if not references:
        raise OmniError(f"nothing was compared: {_SAME}; name a device, or a setting such as fixed_shapes=true")
    share_process()

    print(f"{'module':9}{'device':8}{'error':>9}{'limit':>7}  {'in':12}{'device s':>9}{'CPU s':>7}", flush=True)
    wrong = []
    failures = {}
    for name in modules:
        if name not in references:
            print(f"{name:9}{devices[name]:8}{'-':>9}  not compared: {_SAME}", flush=True)
            continue
        for label, inputs in _trials(tried, name).items():
            try:
                agrees, row = _compare(tried, references[name], name, inputs)
            except OmniError as failure:
                failures[label] = one_line(str(failure))
                row = f"{'-':>9}  FAILED: {failures[label]}"
            else:
                if not agrees:
                    wrong.append(label)
            print(f"{label:9}{devices[name]:8}{row}", flush=True)
    if failures or wrong:
        raise OmniError(_verdict(failures, wrong))
    if left_out := [name for name in modules if name not in references]:
        print(f"{', '.join(left_out)} not compared; the other {len(references)} agree with the CPU")
    else:
        print(f"all {len(modules)} agree with the CPU; the times include loading")
    return 0


def _verdict(failures: dict[str, str], wrong: list[str]) -> str:
    """`failures` has the cause for each row that gave nothing to compare."""
    by_cause: dict[str, list[str]] = {}
    for label, cause in failures.items():
        by_cause.setdefault(cause, []).append(label)
    findings = [f"{', '.join(labels)} failed: {cause}" for cause, labels in by_cause.items()]
    if wrong:
        advice = (
            "try flash_attention=false for a decoder on llama.cpp, precision=bfloat16 or float32 for the others, "
            "or stages.NAME.device=cpu"
        )
        findings.append(f"{', '.join(wrong)} did not agree with the CPU: {advice}")
    return "; ".join(findings)


def _is_beside_a_card(settings: Settings) -> bool:
    """Whether our own vocoder, if it is on the CPU, serves stages that are not."""
    return settings.device != "cpu" and backend_of(settings, "vocoder") != "omni"


def _differs(settings: Settings, stage: str) -> bool:
    """Whether, on a CPU, these settings take the stage off the plain path."""
    backend = backend_of(settings, stage)
    is_decoder = stage in ("llm", "tts")
    if is_decoder and settings.micro_batch != Settings().micro_batch:
        return True
    if stage == "llm" and settings.tensor_parallel > 1:
        return True
    if is_decoder and backend != "torch":
        return settings.flash_attention or (stage == "llm" and settings.kv_cache != "f16")
    if backend == "omni":
        return False
    if stage == "vocoder":  # without fixed shapes it runs on onnxruntime, in float32
        return bool(settings.fixed_shapes)
    return bool(settings.fixed_shapes) or settings.precision not in (None, "float32")


def _trials(model: Minicpm, stage: str) -> dict[str, Arrays]:
    """By the name of their row."""
    trials = {stage: trial(stage, model.bundle, model.settings.seed)}
    if stage == "apm":  # a reference voice and a chat's sound are encoded whole, by other code than a stream
        trials["apm clip"] = {"reference_pcm": trials[stage]["pcm"].ravel()}
    return trials


def _compare(tried: Minicpm, plain: Minicpm, stage: str, inputs: Arrays) -> tuple[bool, str]:
    """Whether the two agree, and the rest of the row."""
    got, device_s = _timed(tried, stage, inputs)
    try:
        wanted, cpu_s = _timed(plain, stage, inputs)
    except OmniError as failure:
        raise OmniError(f"on the CPU's side, {failure}") from failure
    error, array = worst_error(got, wanted)
    limit = _limit(tried, stage)
    agrees = error <= limit
    return agrees, f"{error:9.5f}{limit:7}  {array:12}{device_s:9.1f}{cpu_s:7.1f}  {'ok' if agrees else 'WRONG'}"


def _limit(model: Minicpm, stage: str) -> float:
    if stage != "llm" or backend_of(model.settings, stage) == "torch":
        return _LIMIT
    kinds = {info.kind.name for info in model.bundle.llm.tensors.values()}
    return _LIMIT if kinds <= {"F32", "F16", "BF16"} else _QUANTISED_LIMIT


def _timed(model: Minicpm, name: str, inputs: Arrays) -> tuple[Arrays, float]:
    """On a new thread, as in a conversation: a pinning or a binding must not carry over to the next module."""
    result: Future[Arrays] = Future()

    def work() -> None:
        try:
            result.set_result(probe(model, name, inputs))
        except OmniError as error:
            result.set_exception(error)
        except Exception as error:
            result.set_exception(OmniError(f"{type(error).__name__}: {error}"))

    began = time.perf_counter()
    thread = threading.Thread(target=work, name=f"omni-{name}", daemon=True)
    thread.start()
    thread.join()
    return result.result(), time.perf_counter() - began
