"""Parses Python source that may be hostile, cut short, or written for a newer Python."""

import ast
import contextlib
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator

HIDDEN = "…"
"""What masking leaves in place of a literal."""
LINE_CHARS = 400
"""How much of a single line is read."""

_FILE_NAME = "<job source>"
_SIGNS = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?P<end>[#"'\\].*)|[][(){}]""")
_OPENER_OF, _CLOSER_OF = {")": "_(", "]": "_[", "}": "{"}, {"(": ")", "[": "]", "{": "}"}
_STATEMENT_BEFORE = {
    "elif": "if _: pass\n",
    "else": "if _: pass\n",
    "except": "try: pass\n",
    "finally": "try: pass\n",
}
"""What must stand before a header that continues a statement."""
_COMPLETIONS = ("{}", "{} pass", "{}: pass", "_({})", "{{{}}}", "match _:\n {} pass")
"""A line is a statement, a header, the start of one, arguments, items of a dict, or a `case`."""

# The parser warns of odd escapes and the like, which would reach the job's terminal.
warnings.filterwarnings("ignore", module=_FILE_NAME)


def parse(text: str) -> ast.Module:
    """Parse source, which may be masked. Raises SyntaxError for all that the parser refuses."""
    try:
        return ast.parse(text.replace(HIDDEN, "..."), _FILE_NAME)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error)) from None


def parse_line(text: str) -> list[ast.stmt]:
    """Parse one line, which may be any part of a statement. Empty if no completion of it parses."""
    opening, code, closing = _balance(text.strip()[:LINE_CHARS])
    before = _STATEMENT_BEFORE.get(re.split(r"\W", code, maxsplit=1)[0], "")
    if opening and code.endswith(":"):  # The last line of a header.
        code = code[:-1]
    # The line may also begin or end with an operator, whose operand is on another line.
    for left, right, completion in itertools.product(("", "_ "), ("", " _"), _COMPLETIONS):
        with contextlib.suppress(SyntaxError):
            return parse(before + completion.format(opening + left + code + right + closing)).body
    return []


def dotted_name(node: ast.AST) -> str:
    """Return a name such as `self.queue.get`. It starts with a dot if its start is no name."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    parts.append(node.id if isinstance(node, ast.Name) else "")
    return ".".join(reversed(parts))


def last_name(node: ast.AST) -> str:
    """Return the last part of a dotted name, or nothing for any other expression."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def words_in(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the names, attributes, keyword arguments and strings among these nodes."""
    for node in nodes:
        match node:
            case ast.Name(id=word) | ast.Attribute(attr=word) | ast.keyword(arg=str(word)):
                yield word
            case ast.Constant(value=str(word)):
                yield word


def _balance(line: str) -> tuple[str, str, str]:
    """Return the brackets that a line lacks at its start, its code, and those it lacks at its end.

    The code is without a comment, or a string that the line does not close.
    """
    opening, unclosed = "", []
    for sign in _SIGNS.finditer(line):
        if sign["end"]:
            line = line[: sign.start()].rstrip()
        elif sign[0] in _CLOSER_OF:
            unclosed.append(_CLOSER_OF[sign[0]])
        elif sign[0] in _OPENER_OF and unclosed:
            unclosed.pop()
        elif sign[0] in _OPENER_OF:
            opening = _OPENER_OF[sign[0]] + opening
    return opening, line, "".join(reversed(unclosed))
