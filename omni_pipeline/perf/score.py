"""The final judge's score of several inputs: all their core frames in one pool, or nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from omni_pipeline.errors import OmniError
from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.compare import unlike_engines
from omni_pipeline.perf.pooled import Pooled
from omni_pipeline.perf.remarks import Remark, broken_limit, broken_limits

LEAST_CORE_FRAMES = 30  # the judge's own default; the organisers ask for more


class Score(NamedTuple):
    runs: Sequence[Analysis]
    pooled: Pooled | None  # of every run's core frames, eligible or not; None if there are none
    least_core_frames: int
    unlike: dict[str, list[str]]

    @property
    def core_frames(self) -> int:
        return len(self.pooled.core) if self.pooled else 0

    @property
    def obstacles(self) -> list[Remark]:
        """Why the judge would give no score."""
        found = []
        if count := sum(run.validity is None for run in self.runs):
            found.append(Remark("unjudged_inputs", count=count))
        if count := sum(not run.validity.eligible for run in self.runs if run.validity):
            found.append(Remark("void_inputs", count=count))
        if self.core_frames < max(self.least_core_frames, 1):
            found.append(Remark("too_few_core_frames", count=self.core_frames, least=max(self.least_core_frames, 1)))
        return found

    @property
    def rtf(self) -> float | None:
        return self.pooled.rtf if self.pooled and not self.obstacles else None


def pool_runs(runs: Sequence[Analysis], least_core_frames: int, allow_unlike: bool) -> Score:
    if any(run.report.lite for run in runs):
        raise OmniError("lite's frames are not the judge's, so its runs cannot be pooled")
    paths = [run.report.path.resolve() for run in runs]
    if repeated := next((path for path in paths if paths.count(path) > 1), None):
        raise OmniError(f"{repeated} is named twice, and its frames would count twice")
    unlike = unlike_engines([run.report for run in runs], allow_unlike)
    core = [cost for run in runs if run.pooled for cost in run.pooled.core]
    return Score(runs, Pooled(core, core) if core else None, least_core_frames, unlike)


def broken_score_limits(score: Score, limits: Mapping[str, float], strict: bool) -> Iterator[Remark]:
    """`--max-rtf` holds the score. The other limits hold each run."""
    others = {flag: limit for flag, limit in limits.items() if flag != "--max-rtf"}
    for run in score.runs:
        yield from broken_limits(run, others, strict)
    if "--max-rtf" in limits:
        yield from broken_limit("--max-rtf", limits["--max-rtf"], "score", score.rtf)
    if strict and score.obstacles:
        yield Remark("strict", codes=", ".join(each.code for each in score.obstacles))
