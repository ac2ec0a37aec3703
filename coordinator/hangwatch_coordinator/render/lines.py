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
    """Return the text with control characters spelled out, so that no terminal obeys them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def span(text: str, style: Style = "") -> Span:
    """Return a piece of a line, with any control characters in its text spelled out."""
    return Span(printable(text), style)


def length(line: Line) -> int:
    return sum(len(part.text) for part in line)


def paragraph(text: str, *, label: str = "", style: Style = "", width: int = WIDTH) -> list[Line]:
    """Wrap a text, and indent the lines after the first past the label."""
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
    """Align rows that have one span for each cell, leaving out columns with only a heading."""
    columns = [cells for cells in zip(*rows, strict=True) if any(c.text for c in cells[1:])]
    widths = [max(len(cell.text) for cell in cells) + 2 for cells in columns[:-1]] + [0]
    return [
        [Span(cell.text.ljust(width), cell.style) for cell, width in zip(row, widths, strict=True)]
        for row in zip(*columns, strict=True)
    ]


def join_blocks(blocks: Sequence[list[Line]]) -> list[Line]:
    """Join blocks of lines with an empty line between them, skipping empty blocks."""
    return [line for block in blocks if block for line in ([], *block)][1:]


def plain(lines: Iterable[Line]) -> str:
    """Return lines as one string without styles."""
    return "".join("".join(part.text for part in line).rstrip() + "\n" for line in lines)
