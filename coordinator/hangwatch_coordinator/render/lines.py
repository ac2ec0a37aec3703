"""Lines of styled text. Whatever a job wrote is made harmless as it becomes part of one."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

Style = Literal["", "alarm", "warning", "good", "strong", "faint"]

WIDTH = 100
NO_JOBS = "No jobs are being watched."


class Span(NamedTuple):
    """A piece of a line, in one style."""

    text: str
    style: Style


Line = list[Span]


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal does not obey them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def span(text: str, style: Style = "") -> Span:
    return Span(printable(text), style)


def length(line: Line) -> int:
    return sum(len(part.text) for part in line)


def paragraph(text: str, *, label: str = "", style: Style = "", width: int = WIDTH) -> list[Line]:
    """Wrapped, with the lines after the first indented past the label."""
    pieces = textwrap.wrap(
        printable(text), width - len(label), break_long_words=False, break_on_hyphens=False
    )
    return [
        [span(" " * len(label) if number else label, "strong"), Span(piece, style)]
        for number, piece in enumerate(pieces)
    ]


def paragraphs(label: str, texts: Sequence[str]) -> list[Line]:
    """Wrap several texts below one another, with the label before the first."""
    return [
        line
        for number, text in enumerate(texts)
        for line in paragraph(text, label=" " * len(label) if number else label)
    ]


def table(rows: list[Line]) -> list[Line]:
    """One span to a cell. A column that has nothing below its heading is left out."""
    columns = [cells for cells in zip(*rows, strict=True) if any(c.text for c in cells[1:])]
    widths = [max(len(cell.text) for cell in cells) + 2 for cells in columns[:-1]] + [0]
    return [
        [Span(cell.text.ljust(width), cell.style) for cell, width in zip(row, widths, strict=True)]
        for row in zip(*columns, strict=True)
    ]


def join_blocks(blocks: Sequence[list[Line]]) -> list[Line]:
    """With an empty line between them."""
    return [line for block in blocks if block for line in ([], *block)][1:]


def plain(lines: Iterable[Line]) -> str:
    return "".join("".join(part.text for part in line).rstrip() + "\n" for line in lines)
