"""A document as a list of blocks, and its three renderings. All text is escaped here, but for a chart's."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from omni_pipeline.text import one_line


class Heading(NamedTuple):
    text: str
    level: int = 2


class Paragraph(NamedTuple):
    text: str
    tone: str = ""  # a class of page.css


class Table(NamedTuple):
    header: Sequence[str]  # may be empty
    rows: Sequence[Sequence[str]]
    numeric: range = range(0)  # the columns that are set flush right
    tones: Sequence[str] = ()  # a class of page.css for each row


class Tiles(NamedTuple):
    """A row of headline figures. Only HTML shows it, like `Chart`."""

    figures: Sequence[tuple[str, str, str]]  # label, value, tone


class Chart(NamedTuple):
    title: str
    svg: str


PageBlock = Heading | Paragraph | Table | Tiles | Chart


def escape(text: object) -> str:
    return html.escape(one_line(str(text)))


def as_text(blocks: Sequence[PageBlock]) -> str:
    lines = []
    for block in blocks:
        if isinstance(block, Heading):
            lines += ["", one_line(block.text)]
        elif isinstance(block, Paragraph):
            lines.append(f"  {one_line(block.text)}")
        elif isinstance(block, Table):
            lines += _aligned(block)
    return "\n".join(lines).strip() + "\n"


def _aligned(table: Table) -> Iterator[str]:
    rows = [[one_line(cell) for cell in row] for row in (table.header, *table.rows) if row]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        pads = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [pads[n] + cell if n in table.numeric else cell + pads[n] for n, cell in enumerate(row)]
        yield f"  {'  '.join(cells)}".rstrip()


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def as_markdown(blocks: Sequence[PageBlock]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"{'#' * block.level} {_literal(block.text)}")
        elif isinstance(block, Paragraph):
            parts.append(_literal(block.text))
        elif isinstance(block, Table) and block.rows:
            rule = ["--:" if column in block.numeric else "---" for column in range(len(block.rows[0]))]
            rows = (block.header or [""] * len(rule), rule, *block.rows)
            parts.append("\n".join(f"| {' | '.join(map(_literal, row))} |" for row in rows))
    return "\n\n".join(parts) + "\n"


def _literal(text: str) -> str:
    """Escape Markdown's markup. An underscore within a word is none, and is left readable."""
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", html.escape(one_line(text), quote=False))


def as_html(blocks: Sequence[PageBlock], language: str) -> str:
    title = next(block.text for block in blocks if isinstance(block, Heading))
    body = "\n".join(map(_element, blocks))
    return f"""<!DOCTYPE html>
<html lang="{language}">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>
{Path(__file__).with_name("page.css").read_text(encoding="utf-8")}</style>
<main>
{body}
</main>
</html>
"""


def _element(block: PageBlock) -> str:
    if isinstance(block, Heading):
        return f"<h{block.level}>{escape(block.text)}</h{block.level}>"
    if isinstance(block, Paragraph):
        return f'<p class="{block.tone}">{escape(block.text)}</p>'
    if isinstance(block, Chart):
        return f'<h2>{escape(block.title)}</h2>\n<div class="wide">{block.svg}</div>'
    if isinstance(block, Tiles):
        tiles = (
            f'<div><b class="{tone}">{escape(value)}</b>{escape(label)}</div>' for label, value, tone in block.figures
        )
        return f'<div class="tiles">{"".join(tiles)}</div>'
    lines = ['<div class="wide"><table>']
    if block.header:
        lines.append(f"<tr>{_cells('th', block.header, block.numeric)}</tr>")
    for row, tone in zip_longest(block.rows, block.tones, fillvalue=""):
        lines.append(f'<tr class="{tone}">{_cells("td", row, block.numeric)}</tr>')
    return "\n".join([*lines, "</table></div>"])


def _cells(tag: str, row: Sequence[str], numeric: range) -> str:
    kinds = ("number" if column in numeric else "words" for column in range(len(row)))
    return "".join(f'<{tag} class="{kind}">{escape(cell)}</{tag}>' for cell, kind in zip(row, kinds, strict=True))
