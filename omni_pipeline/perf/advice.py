"""Whether a run keeps up, its busiest stage, and the one setting most likely to help on its host."""

from __future__ import annotations

import math
import shlex
from pathlib import PurePath
from typing import Literal, NamedTuple

from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.remarks import AUDIBLE_GAP_MS, Remark
from omni_pipeline.perf.report import Report

# `late`: no stage is slower than real time, and yet the listener waits or input is lost.
Pace = Literal["keeps_up", "only_listens", "late", "behind", "unknown"]

DEEP_QUEUE = 16
_BLOCKED_SHARE = 0.1  # of the LLM's own compute, from which its waiting is worth a change
_MOST_THREADS = 32
_REAL_TIME_MS = 1000  # a run that fails under a shorter interval may still keep up
_LITE_MOVABLE = ("vpm", "apm", "llm")
_LITE_SERIAL = ("vad", "tts")  # more threads do nothing for these
_LAYERS = {"llm": ("gpu_layers", 36), "tts": ("tts_gpu_layers", 20)}  # the setting, and the model's layers


class Step(NamedTuple):
    """What to try next. Both its texts are empty if there is nothing to set."""

    reason: str  # the code of its wording
    setting: str = ""
    flag: str = ""  # the same, ready to paste


class Advice(NamedTuple):
    pace: Pace
    stage: str | None  # the busiest; None if nothing was measured
    load: float | None
    step: Step

    @property
    def reason(self) -> Remark:
        return Remark(self.step.reason, stage=self.stage)


def _set(setting: str, reason: str) -> Step:
    return Step(reason, setting, f"--set {setting}")


def _type(words: str, reason: str) -> Step:
    return Step(reason, words, words)


def advise(analysis: Analysis) -> Advice:
    loads = _loads(analysis)
    if not any(loads.values()):
        return Advice("unknown", None, None, Step("try_input"))
    stage = max(loads, key=loads.__getitem__)
    pace = _pace(analysis, loads[stage])
    return Advice(pace, stage, loads[stage], _next_step(analysis, stage, pace))


def _loads(analysis: Analysis) -> dict[str, float]:
    loads = {name: stage.load for name, stage in analysis.stages.items()}
    if "llm_prefill" in loads:  # stage timings list the two apart, but one thread does both
        loads["llm"] = loads.pop("llm_prefill") + loads.pop("llm_decode", 0)
    if loads or not analysis.upstream:
        return loads
    # With no stage times, a frame's path has two parts: up to its decision, and from there to its speech.
    parts = {"decision": analysis.upstream.llm_mean_decode_ms, "speech": analysis.upstream.decision_to_audio_p50_ms}
    return {name: ms / analysis.report.frame_ms for name, ms in parts.items() if ms is not None and ms > 0}


def _pace(analysis: Analysis, load: float) -> Pace:
    report = analysis.report
    if load >= 1:
        return "behind"
    lost_input = report.own.get("frames_dropped") or report.own.get("pictures_dropped")
    stutters = analysis.playback and analysis.playback.longest_gap_ms >= AUDIBLE_GAP_MS
    upstream = analysis.upstream
    fails = upstream and upstream.verdict == "fail" and not report.unpaced and upstream.interval_ms >= _REAL_TIME_MS
    if lost_input or stutters or fails:
        return "late"
    if not report.timing_only and not analysis.turns:
        return "only_listens"
    return "keeps_up"


def _next_step(analysis: Analysis, stage: str, pace: Pace) -> Step:
    report = analysis.report
    if pace == "only_listens":
        return Step("try_input")
    if stage not in report.part("stages"):
        return Step("try_nothing") if pace == "keeps_up" else _for_unknown_host(stage)
    if _llm_waits_for_tts(analysis):
        return _set(f"stages.tts.queue={DEEP_QUEUE}", "try_queue")
    on_cpu = report.part("stages")[stage]["device"] == "cpu"
    if step := _for_cpu(analysis, stage) if on_cpu else _for_card(report, stage):
        return step
    if pace == "keeps_up":  # so nothing is worth a loss of quality
        return Step("try_nothing")
    if step := _at_a_cost(report, stage):
        return step
    command = "omni-pipeline tune"
    if model := report.part("settings").get("model"):
        command += f" -m {shlex.quote(str(model))}"
    return Step("try_faster_host" if on_cpu and pace == "behind" else "try_tune", "omni-pipeline tune", command)


def _for_unknown_host(stage: str) -> Step:
    """A file that names no placement may be llama.cpp-omni's, which shares these with us."""
    if stage == "encode":
        return _type("--no-vision", "try_no_pictures")
    if stage in ("token2wav", "speech"):
        return Step("try_t2w_threads", "OMNI_T2W_THREADS", "OMNI_T2W_THREADS=$(nproc)")
    return _type("-ngl 99", "try_offload")


def _llm_waits_for_tts(analysis: Analysis) -> bool:
    llm = analysis.stages.get("llm")
    if llm is None or analysis.report.lite:  # lite's LLM stands back on purpose while its first phrase is made
        return False
    depth = analysis.report.part("stages").get("tts", {}).get("queue", DEEP_QUEUE)
    return depth < DEEP_QUEUE and (llm.blocked_ms or 0) > _BLOCKED_SHARE * llm.compute_ms


def _for_cpu(analysis: Analysis, name: str) -> Step | None:
    report = analysis.report
    stages = report.part("stages")
    host = report.part("host")
    threads = stages[name]["threads"]
    cpus = len(stages[name].get("cpus") or ()) or host.get("cpus") or threads
    cpus = min(cpus, host.get("cpu_quota") or cpus)
    if threads > cpus:
        return _set(f"stages.{name}.threads={cpus}", "try_fewer_threads")
    more = threads if report.lite and name in _LITE_SERIAL else min(2 * threads, cpus, _MOST_THREADS)
    movable = not report.lite or name in _LITE_MOVABLE
    if movable and (name != "vocoder" or more <= threads):
        if device := next((each["device"] for each in stages.values() if each["device"] != "cpu"), None):
            return _set(f"stages.{name}.device={device}", "try_device")
        if card := report.own.get("unused_card"):
            return _set(f"stages.{name}.device={card}", "try_accelerator")
    if more > threads and _has_idle_cpus(analysis, name):
        return _set(f"stages.{name}.threads={more}", "try_more_threads")
    return None


def _has_idle_cpus(analysis: Analysis, name: str) -> bool:
    """Whether any CPU time is left beside this stage's threads and the other stages' work."""
    host = analysis.report.part("host")
    busy = 0.0
    for other, place in analysis.report.part("stages").items():
        if place["device"] == "cpu" and other in analysis.stages:
            share = 1 if other == name else min(analysis.stages[other].load, 1)
            busy += share * place["threads"]
    cpus: float = min(host.get(key) or math.inf for key in ("cpus", "cpu_quota"))
    return busy < cpus


def _for_card(report: Report, name: str) -> Step | None:
    if name not in _LAYERS or _is_on_torch(report, name):
        return None
    settings = report.part("settings")
    setting, layers = _LAYERS[name]
    if settings.get(setting) in range(layers):
        return _set(f"{setting}=-1", "try_all_layers")
    if not settings.get("flash_attention"):
        return _set("flash_attention=true", "try_flash_attention")
    return None


def _at_a_cost(report: Report, name: str) -> Step | None:
    """A step that changes what the model sees or says."""
    settings = report.part("settings")
    if name == "vpm":
        return _set("max_slices=1" if (settings.get("max_slices") or 1) > 1 else "vision=false", "try_less_vision")
    full_size = "F16" in PurePath(str(report.meta.get("llm_path"))).name and not settings.get("llm_quant")
    on_npu = report.part("stages")[name]["device"].startswith("npu")
    if name == "llm" and full_size and not on_npu and not _is_on_torch(report, name):
        return _set("llm_quant=int8", "try_quantised")
    return None


def _is_on_torch(report: Report, name: str) -> bool:
    """That backend has none of llama.cpp's settings: it ignores flash attention, and refuses to quantise."""
    settings = report.part("settings")
    own = (settings.get("stages") or {}).get(name) or {}
    return (own.get("backend") or settings.get("backend")) == "torch"
