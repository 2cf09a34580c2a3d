"""The trials' delays against their numbers of conversations, as an SVG picture."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from omni_pipeline.commands.capacity.trial import LATE_MS, Outcome

_WIDTH, _HEIGHT = 720, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 700, 50, 310  # of the bars' area
_MOST_LABELS = 24


def plot(outcomes: Sequence[Outcome], title: str) -> str:
    highest_ms = 1.1 * max(LATE_MS, *(each.p99_delay_ms for each in outcomes))
    slot = (_RIGHT - _LEFT) / max(len(outcomes), 4)

    def height_of(ms: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * ms / highest_ms

    parts = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 20, title, "start"),
        _text(_LEFT, 38, "Delay within which 99% of seconds were answered", "start"),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 12, "Conversations at once", "middle"),
    ]
    for index, each in enumerate(outcomes):
        middle, top = _LEFT + (index + 0.5) * slot, height_of(each.p99_delay_ms)
        colour = "#2b7bba" if each.passed else "#d95f02"
        shape = f'x="{middle - 0.4 * slot:.1f}" y="{top:.1f}" width="{0.8 * slot:.1f}" height="{_BOTTOM - top:.1f}"'
        parts.append(f'<rect {shape} fill="{colour}"><title>{each.p99_delay_ms:.0f} ms</title></rect>')
        if index % (len(outcomes) // _MOST_LABELS + 1) == 0:
            parts.append(_text(middle, _BOTTOM + 18, str(each.conversations), "middle"))
    for ms, dashes in ((0, "none"), (LATE_MS, "6 4")):
        y = height_of(ms)
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="black" stroke-dasharray="{dashes}"/>')
        parts.append(_text(_LEFT - 6, y + 4, f"{ms} ms", "end"))
    style = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" {style}>'
    return "\n".join([head, *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'
