"""The page's pictures, as SVG whose size does not grow with the run."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import groupby
from statistics import fmean

from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.compare import Comparison
from omni_pipeline.perf.occupancy import depths, stays
from omni_pipeline.perf.report import Report
from omni_pipeline.perf.show.blocks import Chart, escape
from omni_pipeline.perf.show.wording import Wording

_WIDTH, _LEFT, _PLOT, _ROW = 1000, 110, 790, 24  # pixels
# Top and height, within a row.
_SPAN_PLACES = {"compute": (1, 15), "blocked": (6, 5), "wait": (17, 4), "batch": (6, 5)}
_WINDOW_MS = 90_000  # of a longer run, the timeline shows this much
_MOST_SHAPES = 20_000


class _Canvas:
    """Labelled rows over one axis, from `first` to `last`."""

    def __init__(self, first: float, last: float) -> None:
        self._first = first
        self._last = last
        self._shapes: list[str] = []
        self.top = 0

    def x(self, value: float) -> float:
        return _LEFT + _PLOT * min(max((value - self._first) / (self._last - self._first), 0), 1)

    def row(self, label: str, remark: str = "") -> None:
        if self._shapes:
            self.top += _ROW
        self.text(_LEFT - 8, 15, label, anchor="end")
        self.text(_LEFT + _PLOT + 8, 15, remark, "faint")
        self.rect(_LEFT, _PLOT, "lane")

    def bar(self, start: float, end: float, style: str, tip: str = "", y: float = 1, height: float = 20) -> None:
        if end >= self._first and start <= self._last and len(self._shapes) < _MOST_SHAPES:
            self.rect(self.x(start), max(self.x(end) - self.x(start) - 0.4, 0.6), style, tip, y, height)

    def rect(self, x: float, width: float, style: str, tip: str = "", y: float = 1, height: float = 20) -> None:
        place = f'x="{x:.1f}" y="{self.top + y:.1f}" width="{width:.1f}" height="{height:.1f}"'
        title = f"<title>{escape(tip)}</title>" if tip else ""
        self._shapes.append(f'<rect class="{escape(style)}" {place}>{title}</rect>')

    def text(self, x: float, y: float, text: str, style: str = "", anchor: str = "start") -> None:
        place = f'x="{x:.1f}" y="{self.top + y:.1f}" text-anchor="{anchor}"'
        self._shapes.append(f'<text class="{style}" {place}>{escape(text)}</text>')

    def axis(self, scale: float = 1, unit: str = "") -> None:
        self.top += _ROW
        rough = (self._last - self._first) / scale / 10
        power = 10 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        for tick in range(math.ceil(self._first / scale / step), math.floor(self._last / scale / step) + 1):
            self.rect(self.x(tick * step * scale) - 0.5, 1, "grid", y=-2, height=5)
            self.text(self.x(tick * step * scale), 15, f"{tick * step:g}{unit}", "faint", "middle")

    def limit(self, value: float) -> None:
        self._shapes.append(f'<path class="limit" d="M{self.x(value):.1f} 0V{self.top + _ROW}"/>')

    def legend(self, entries: Iterable[tuple[str, str]]) -> None:
        self.top += _ROW - 4
        x = _LEFT
        for style, label in entries:
            self.rect(x, 10, style, y=6, height=10)
            self.text(x + 14, 15, label, "faint")
            x += 34 + sum(7 if character.isascii() else 12 for character in label)

    def chart(self, title: str) -> Chart:
        frame = f'viewBox="0 0 {_WIDTH} {self.top + _ROW}" role="img" aria-label="{escape(title)}"'
        return Chart(title, f"<svg {frame}>{''.join(self._shapes)}</svg>")


def charts(analysis: Analysis, say: Wording) -> Iterator[Chart]:
    report = analysis.report
    if analysis.stages:
        yield _shares(analysis, say)
    ends = [frame.done or 0 for frame in report.frames] + [span.end for span in report.spans[-64:]]
    ends += [cut.time for cut in report.interruptions]
    end = max(ends + [chunk.complete + 1000 * chunk.seconds for chunk in report.chunks], default=0)
    if end >= 1:
        yield _timeline(analysis, end, say)
        yield _queues(report, end, say)


def comparison_chart(comparison: Comparison, say: Wording) -> Chart:
    """Each stage's mean load, A above B."""
    sides = comparison.a, comparison.b
    loads = {
        stage: [fmean(run.stages[stage].load for run in side if stage in run.stages) for side in sides]
        for stage in comparison.a[0].stages
        if stage in comparison.b[0].stages
    }
    most = max(map(max, loads.values()))
    canvas = _Canvas(0, 1.1 * max(most, 0.01))
    for stage, (before, after) in loads.items():
        canvas.row(stage, f"{before:.2f} \N{RIGHTWARDS ARROW} {after:.2f}")
        canvas.bar(0, before, "before", f"A {before:.3f}", y=2, height=8)
        canvas.bar(0, after, "after", f"B {after:.3f}", y=11, height=8)
    keys = [("before", "A"), ("after", "B")]
    if 1.1 * most >= 1:
        canvas.limit(1)
        keys.append(("gap", say("real_time")))
    canvas.axis()
    canvas.legend(keys)
    return canvas.chart(say("loads"))


def _shares(analysis: Analysis, say: Wording) -> Chart:
    name, rtf = analysis.rtf
    shares = analysis.stage_rtf
    canvas = _Canvas(0, 1.1 * max(1, sum(shares.values()), *(stage.load for stage in analysis.stages.values())))
    if shares:
        canvas.row(say(name), f"{rtf:.2f}")
        reached = 0.0
        for stage, share in shares.items():
            canvas.bar(reached, reached + share, f"compute {stage}", f"{stage} {share:.3f}")
            reached += share
    for stage, times in analysis.stages.items():
        canvas.row(say("load", stage=stage), f"{times.load:.2f}")
        canvas.bar(0, times.load, f"compute {stage}", y=5, height=12)
    canvas.limit(1)
    canvas.axis()
    keys = [(f"compute {stage}", f"{stage} {share:.2f}") for stage, share in shares.items()]
    canvas.legend([*keys, ("gap", say("real_time"))])
    return canvas.chart(say("shares"))


def _timeline(analysis: Analysis, end: float, say: Wording) -> Chart:
    report = analysis.report
    first = 0.0
    title = say("timeline")
    if end > _WINDOW_MS:
        slowest = max(report.frames, key=lambda frame: frame.total or 0, default=None)
        first = min(max(((slowest and slowest.done) or 0) - _WINDOW_MS / 2, 0), end - _WINDOW_MS)
        end = first + _WINDOW_MS
        title = say("timeline_part", first=first / 1000, last=end / 1000)
    canvas = _Canvas(first, end)

    canvas.row(say("row_decision"))
    for frame in report.frames:
        if frame.push is not None and frame.done is not None and frame.done >= first and frame.push <= end:
            state = "speak" if frame.speak else "listen"
            if frame.idle:
                state = "idle"
            tip = f"#{frame.number} {say(f'key_{state}')} {frame.done - frame.push:.0f} ms {frame.text or ''}"
            canvas.bar(frame.push, frame.done, state, tip, y=1 + 7 * (frame.number % 3), height=6)  # they overlap
    keys = ["listen", "speak", "idle"]
    if report.spans:
        keys += ["compute", "wait", "blocked"]
        shown = [span for span in report.spans if span.end >= first and span.start <= end]
        if any(span.kind == "batch" for span in shown):
            keys.append("batch")
        for stage in analysis.stages:
            canvas.row(stage)
            for span in shown:
                if span.stage == stage and (ms := span.end - span.start) >= 0.5:
                    style = f"compute {stage}" if span.kind == "compute" else span.kind
                    tip = f"#{span.frame} {say(f'key_{span.kind}')} {ms:.1f} ms"
                    canvas.bar(span.start, span.end, style, tip, *_SPAN_PLACES[span.kind])

    canvas.row(say("row_playback"))
    cuts = sorted(cut.time for cut in report.interruptions)
    for turn in analysis.turns:
        if turn.chunks:  # from the first of them until the turn has been played, or is cut off
            start = turn.chunks[0].complete
            next_cut = bisect_left(cuts, start)
            played = start + 1000 * turn.heard_s + turn.buffer_ms
            canvas.bar(start, min([played, *cuts[next_cut : next_cut + 1]]), "speak")
    for gap in (gap for turn in analysis.turns for gap in turn.gaps):
        canvas.bar(gap.start, gap.start + gap.ms, "gap", f"{say('key_gap')} {gap.ms:.0f} ms")
    for cut in cuts:
        if first <= cut <= end:
            canvas.rect(canvas.x(cut) - 2, 4, "cut", say("key_cut"), y=-1, height=24)
    if cuts:
        keys.append("cut")
    canvas.axis(1000, " s")
    canvas.legend((key, say(f"key_{key}")) for key in [*keys, "gap"])
    return canvas.chart(title)


def _queues(report: Report, end: float, say: Wording) -> Chart:
    canvas = _Canvas(0, end)
    for stage, items in stays(report).items():
        columns = depths(items, end, _PLOT)
        depth = report.part("stages").get(stage, {}).get("queue")
        peak = max(columns)
        x = _LEFT
        label = say("input") if stage == "input" else stage
        canvas.row(label, say("peak_of" if depth else "peak", peak=peak, depth=depth))
        for level, run in groupby(columns):
            width, height = len(list(run)), 20 * level / max(peak, 4)
            if level > 0:
                canvas.rect(x, width, f"compute {stage}", str(level), 21 - height, height)
            x += width
    canvas.axis(1000, " s")
    return canvas.chart(say("queues"))
