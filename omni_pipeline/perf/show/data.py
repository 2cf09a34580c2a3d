"""The JSON of `--json`. Its keys and codes are the same in every language."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from omni_pipeline.perf.advice import advise
from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.compare import Comparison
from omni_pipeline.perf.remarks import Remark, notes, warnings
from omni_pipeline.perf.report import Record
from omni_pipeline.perf.score import Score
from omni_pipeline.perf.show.comparison_page import comparison_notes
from omni_pipeline.perf.show.wording import Wording

VERSION = 1
_COPIED = ("status", "facts", "input", "host", "versions", "peak_memory_mb", "device_peaks")


def run_data(analysis: Analysis, broken: Sequence[Remark], say: Wording) -> Record:
    report = analysis.report
    advice = advise(analysis)
    stages = {
        name: {key: getattr(stage, key) for key in ("compute_ms", "wait_ms", "blocked_ms", "load")}
        | report.part("stages").get(name, {})
        for name, stage in analysis.stages.items()
    }
    return {
        "version": VERSION,
        "file": str(report.path),
        **(analysis.upstream._asdict() if analysis.upstream else {}),
        "pooled_rtf": analysis.pooled.rtf if analysis.pooled else None,
        "core_frames": len(analysis.pooled.core) if analysis.pooled else None,
        "judge": {"eligible": analysis.validity.eligible, **analysis.validity._asdict()} if analysis.validity else None,
        "compute_rtf": analysis.compute_rtf,
        "stage_rtf": analysis.stage_rtf,
        "stages": stages,
        "first_audio": analysis.first_audio._asdict(),
        "playback": analysis.playback._asdict() if analysis.playback else None,
        "speech": analysis.speech._asdict() if analysis.upstream else None,
        "frames": analysis.frames._asdict(),
        "run": {"engine": report.engine, "seed": report.part("settings").get("seed")}
        | {key: report.own.get(key) for key in _COPIED},
        "warnings": _worded(warnings(analysis), say),
        "notes": _worded(notes(analysis), say),
        "broken_limits": _worded(broken, say),
        "bottleneck": {"stage": advice.stage, "load": advice.load, "pace": advice.pace},
        "try_next": {"setting": advice.step.setting, "flag": advice.step.flag, "reason": say.remark(advice.reason)},
    }


def comparison_data(comparison: Comparison, broken: Sequence[Remark], say: Wording) -> Record:
    return {
        "version": VERSION,
        "rows": [row._asdict() for row in comparison.rows],
        "unlike": comparison.unlike,
        "changed": comparison.changed,
        "notes": _worded(comparison_notes(comparison), say),
        "broken_limits": _worded(broken, say),
        "a": [run_data(run, (), say) for run in comparison.a],
        "b": [run_data(run, (), say) for run in comparison.b],
    }


def score_data(score: Score, broken: Sequence[Remark], say: Wording) -> Record:
    return {
        "version": VERSION,
        "score": score.rtf,
        "obstacles": _worded(score.obstacles, say),
        "pooled_rtf": score.pooled.rtf if score.pooled else None,
        "core_frames": score.core_frames,
        "min_core_frames": score.least_core_frames,
        "stage_rtf": score.pooled.stage_rtf if score.pooled else {},
        "unlike": score.unlike,
        "broken_limits": _worded(broken, say),
        "runs": [run_data(run, (), say) for run in score.runs],
    }


def _worded(remarks: Iterable[Remark], say: Wording) -> list[Record]:
    return [{"code": remark.code, "text": say.remark(remark)} for remark in remarks]
