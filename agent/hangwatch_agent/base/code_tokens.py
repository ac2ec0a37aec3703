"""Splits Python source into statements with Python's own tokenizer, whatever state it is in.

The job's Python may be newer than ours, a file may be half edited, and a log holds single lines.
Text that the tokenizer cannot read therefore becomes a token too, and reading goes on after it.
"""

import re
import tokenize
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

UNREADABLE = tokenize.ERRORTOKEN
OPENING, CLOSING = ("(", "[", "{"), (")", "]", "}")

Position = tuple[int, int]
"""A line and a column, both counted from 0."""

_LINE_ENDS = (tokenize.NEWLINE, tokenize.NL)
_LAYOUT = (tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)
_NESTING = {
    kind: 1 if name.endswith("START") else -1
    for kind, name in tokenize.tok_name.items()
    if name.endswith(("STRING_START", "STRING_END"))
}
"""From Python 3.12 on, the tokenizer gives an f-string in pieces, between these tokens."""
_TEMPLATE_PREFIXES = ("t", "rt", "tr")
"""Before Python 3.14, the tokenizer takes the prefix of a template string for a name."""
_STRING_START = re.compile(r"""([A-Za-z]*)("{3}|'{3}|["'])""")
_TRIPLE_QUOTE = re.compile("\"{3}|'{3}")
_NOT_PLAIN = re.compile(r"[^\x00-\x7f]|\r")
_FIELD_START = re.compile(r"\{\{?")
_IN_FIELD = re.compile(r"""'[^']*'|"[^"]*"|[][(){}:'"]""")


class Token(NamedTuple):
    """One token. A string is always one token, also if it has replacement fields."""

    kind: int
    text: str
    start: Position
    end: Position


class Field(NamedTuple):
    """Where a replacement field lies in the body of an f-string."""

    start: int
    code_end: int
    """Its colon, or else its closing brace."""
    end: int


class Literal(NamedTuple):
    """The parts of a string token."""

    prefix: str
    quote: str
    body: str

    @classmethod
    def of(cls, text: str) -> "Literal":
        opening = _STRING_START.match(text)
        assert opening is not None
        return cls(opening[1], opening[2], text[opening.end() : -len(opening[2])])

    def fields(self) -> list[Field] | None:
        """Returns its replacement fields, or None if the last of them is not closed."""
        found: list[Field] = []
        at = 0 if self.prefix.strip("rRbBuU") else len(self.body)
        while opening := _FIELD_START.search(self.body, at):
            at = opening.end()
            if opening[0] == "{":
                if (field := _field_at(self.body, opening.start())) is None:
                    return None
                found.append(field)
                at = field.end
        return found


def statements(lines: Sequence[str]) -> Iterator[list[Token]]:
    """Yields the tokens of each logical line. The lines must not be indented."""
    statement: list[Token] = []
    depth = 0
    for token in _tokens(lines):
        if token.kind not in _LINE_ENDS:
            statement.append(token)
            depth += (token.text in OPENING) - (token.text in CLOSING and depth > 0)
        if token.kind == UNREADABLE or (token.kind in _LINE_ENDS and statement and not depth):
            yield statement
            statement, depth = [], 0
    yield statement


def text_between(lines: Sequence[str], start: Position, end: Position) -> str:
    if start[0] == end[0]:
        return lines[start[0]][start[1] : end[1]]
    first, last = lines[start[0]][start[1] :], lines[end[0]][: end[1]]
    return "\n".join([first, *lines[start[0] + 1 : end[0]], last])


def _tokens(lines: Sequence[str]) -> Iterator[Token]:
    row = 0
    while row < len(lines):
        start, row = yield from _tokens_until_error(lines, row)
        text = text_between(lines, start, (row, len(lines[row])))
        # What could not be read may open a string, whose next lines must not pass for code.
        if len(quotes := _TRIPLE_QUOTE.findall(text)) % 2:
            later = (at for at in range(row + 1, len(lines)) if quotes[-1] in lines[at])
            row = next(later, len(lines) - 1)
        if text.strip():
            end = row, len(lines[row])
            yield Token(UNREADABLE, text_between(lines, start, end), start, end)
        row += 1


def _tokens_until_error(
    lines: Sequence[str], first: int
) -> Generator[Token, None, tuple[Position, int]]:
    """Returns where the last good token ends, and the last line that the tokenizer has taken."""
    row = first

    def feed() -> Iterator[str]:
        nonlocal row
        for row in range(first, len(lines)):
            line = lines[row]
            yield (line if line.isascii() and "\r" not in line else _as_ascii(line)) + "\n"

    read_to = start = first, 0
    nesting, prefix = 0, None
    try:
        for kind, text, begins, ends, _ in tokenize.generate_tokens(feed().__next__):
            if kind == UNREADABLE:
                break
            if not nesting and prefix is None:
                start = first + begins[0] - 1, begins[1]
            end = first + ends[0] - 1, ends[1]
            if kind in _NESTING or prefix is not None:
                nesting += _NESTING.get(kind, 0)
                kind, prefix = tokenize.STRING, None
            elif text in _TEMPLATE_PREFIXES and lines[end[0]].startswith(("'", '"'), end[1]):
                prefix = text
            if nesting or prefix is not None or kind in _LAYOUT:
                continue
            if kind == tokenize.STRING:
                text = text_between(lines, start, end)
            # Before Python 3.12, an f-string that reuses its quotes in a field ends too early.
            if kind == tokenize.STRING and "{" in text and Literal.of(text).fields() is None:
                break
            yield Token(kind, text, start, end)
            read_to = end
    except (tokenize.TokenError, SyntaxError, ValueError):
        pass
    return read_to, row


def _as_ascii(line: str) -> str:
    """Early releases of Python 3.12 count the columns of other characters wrongly."""
    return _NOT_PLAIN.sub(lambda found: "_" if found[0].isalnum() else "$", line)


def _field_at(body: str, start: int) -> Field | None:
    depth, colon = 0, None
    for mark in _IN_FIELD.finditer(body, start):
        if mark[0] in ("'", '"'):
            return None
        depth += (mark[0] in OPENING) - (mark[0] in CLOSING)
        if depth == 0:
            return Field(start, colon or mark.start(), mark.end())
        if mark[0] == ":" and depth == 1:
            colon = colon or mark.start()
    return None
