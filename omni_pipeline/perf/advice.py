"""The stage that holds a run back, and the one setting most likely to help."""

from __future__ import annotations

from pathlib import PurePath
from typing import NamedTuple

from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.remarks import Remark
from omni_pipeline.perf.report import Report

DEEP_QUEUE = 16
_BLOCKED_SHARE = 0.1  # of the LLM's own compute, from which its waiting is worth a change
_MOST_THREADS = 32
_LITE_MOVABLE = ("apm", "llm")
_LAYERS = {"llm": ("gpu_layers", 36), "tts": ("tts_gpu_layers", 20)}  # the setting, and the model's layers
# A file that names no placement may be llama.cpp-omni's, which shares these with us.
_BLIND = {
    "encode": ("--no-vision", "try_no_pictures"),
    "token2wav": ("OMNI_T2W_THREADS", "try_t2w_threads"),
    "speech": ("OMNI_T2W_THREADS", "try_t2w_threads"),
}


class Advice(NamedTuple):
    stage: str | None  # None: nothing was measured
    load: float | None
    setting: str
    reason: Remark


def advise(analysis: Analysis) -> Advice:
    loads = {name: stage.load for name, stage in analysis.stages.items()} or _estimated_loads(analysis)
    if not any(loads.values()):
        return Advice(None, None, "--test PREFIX N", Remark("try_input"))
    stage = max(loads, key=loads.__getitem__)
    if stage not in analysis.report.part("stages"):
        setting, code = _BLIND.get(stage, ("-ngl 99", "try_offload"))
    elif _llm_waits_for_tts(analysis):
        setting, code = f"stages.tts.queue={DEEP_QUEUE}", "try_queue"
    else:
        setting, code = _speed_up(analysis.report, stage)
    return Advice(stage, loads[stage], setting, Remark(code, stage=stage))


def _estimated_loads(analysis: Analysis) -> dict[str, float]:
    """With no stage times, a frame's path has two parts: up to its decision, and from there to its speech."""
    if not analysis.upstream:
        return {}
    parts = {"decision": analysis.upstream.llm_mean_decode_ms, "speech": analysis.upstream.decision_to_audio_p50_ms}
    return {name: ms / analysis.report.frame_ms for name, ms in parts.items() if ms is not None and ms > 0}


def _llm_waits_for_tts(analysis: Analysis) -> bool:
    llm = analysis.stages.get("llm")
    if llm is None or analysis.report.lite:  # lite's LLM stands back on purpose while its first phrase is made
        return False
    depth = analysis.report.part("stages").get("tts", {}).get("queue", DEEP_QUEUE)
    return depth < DEEP_QUEUE and (llm.blocked_ms or 0) > _BLOCKED_SHARE * llm.compute_ms


def _speed_up(report: Report, name: str) -> tuple[str, str]:
    """The setting to try for a stage, and the code of the reason."""
    stages = report.part("stages")
    settings = report.part("settings")
    stage = stages[name]
    movable = not report.lite or name in _LITE_MOVABLE
    if stage["device"] == "cpu":
        cpus = len(stage.get("cpus") or ()) or report.part("host").get("cpus") or stage["threads"]
        device = next((each["device"] for each in stages.values() if each["device"] != "cpu"), None)
        more = min(2 * stage["threads"], cpus, _MOST_THREADS)
        if stage["threads"] > cpus:
            return f"stages.{name}.threads={cpus}", "try_fewer_threads"
        if device and movable and (name != "vocoder" or more <= stage["threads"]):
            return f"stages.{name}.device={device}", "try_device"
        if more > stage["threads"]:
            return f"stages.{name}.threads={more}", "try_more_threads"
    elif name in _LAYERS:
        setting, layers = _LAYERS[name]
        if settings.get(setting) in range(layers):
            return f"{setting}=-1", "try_all_layers"
        if not settings.get("flash_attention"):
            return "flash_attention=true", "try_flash_attention"
    if name == "vpm":
        return ("max_slices=1" if (settings.get("max_slices") or 1) > 1 else "vision=false"), "try_less_vision"
    model = PurePath(str(report.meta.get("llm_path"))).name
    if name == "llm" and "F16" in model and not report.seeded and not stage["device"].startswith("npu"):
        return f"model={model.replace('F16', 'Q8_0')}", "try_quantised"
    if stage["device"] == "cpu" and movable:
        return f"stages.{name}.device=gpu", "try_accelerator"
    return "omni-pipeline tune", "try_tune"
