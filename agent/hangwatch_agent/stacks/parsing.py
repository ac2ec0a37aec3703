"""Parses a source file one function at a time.

The tree of a large library file takes tens of megabytes. And where the job's Python is newer than
ours, syntax that we do not know then costs the facts of one function, and not of the whole file.
"""

import ast
import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from hangwatch_proto.frames.syntax import HIDDEN, parse

MAX_PARSED_CHARS = 64_000
"""Longer code is not parsed in one piece. Its tree would take more than 6 MB."""
_MAX_SKIPPED_LINES = 4
"""How many statements of one function may be left out because our Python cannot parse them."""

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Tree:
    """The syntax tree of one part of a file, with the file's own line numbers."""

    def __init__(self, module: ast.Module, lines: Sequence[str], *, is_whole: bool) -> None:
        self.module, self.lines = module, lines
        self.is_whole = is_whole
        """No statement was left out."""

    @cached_property
    def nodes_by_line(self) -> dict[int, list[ast.AST]]:
        """A call belongs to the line that names its function, which is the line of its frame."""
        found = defaultdict(list)
        for node in ast.walk(self.module):
            line = (
                node.func.end_lineno if isinstance(node, ast.Call) else getattr(node, "lineno", 0)
            )
            found[line or 0].append(node)
        return found


class ParsedFile:
    """Gives the trees of a file's outermost functions, and of the code between those."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines
        self._functions = list(_function_spans(lines))
        self._last: tuple[range | None, Tree | None] | None = None

    def tree_at(self, line: int) -> Tree | None:
        """Return a tree that holds a line, or None if that part of the file does not parse."""
        before = bisect.bisect_right(self._functions, line - 1, key=lambda span: span.start)
        span = self._functions[before - 1] if before else None
        if span is not None and line - 1 not in span:
            span = None
        if self._last is None or self._last[0] != span:
            part = self._part(span)
            # A line that only seems to end a function, as in a string, spoils the part alone.
            self._last = span, self._parsed(part) or self._whole or self._repaired(part)
        return self._last[1]

    def trees(self) -> Iterator[Tree | None]:
        """Yield trees that hold each line once, and None for each part that does not parse."""
        if self._whole:
            yield self._whole
        else:
            for part in map(self._part, (None, *self._functions)):
                yield self._parsed(part) or self._repaired(part)

    @cached_property
    def _whole(self) -> Tree | None:
        return self._parsed((0, list(self._lines)))

    def _part(self, span: range | None) -> tuple[int, list[str]]:
        """Return the first index and the lines of a function, or of all outside the functions."""
        if span is not None:
            return span.start, list(self._lines[span.start : span.stop])
        lines = list(self._lines)
        for each in self._functions:
            stub = " " * _indent_of(lines[each.start]) + "def _(): pass"
            lines[each.start : each.stop] = [stub] + [""] * (len(each) - 1)
        return 0, lines

    def _parsed(self, part: tuple[int, list[str]]) -> Tree | None:
        # Masking hides all of a line that it does not take for code.
        is_whole = HIDDEN not in map(str.strip, part[1])
        try:
            return Tree(_parse_part(*part), self._lines, is_whole=is_whole)
        except SyntaxError:
            return None

    def _repaired(self, part: tuple[int, list[str]]) -> Tree | None:
        """Parse a part without those of its statements that fail, if each is a single line."""
        start, lines = part
        for _ in range(_MAX_SKIPPED_LINES + 1):
            try:
                return Tree(_parse_part(start, lines), self._lines, is_whole=False)
            except SyntaxError as error:
                at = (error.lineno or 0) - 1 - start
            if not 0 <= at < len(lines):
                break
            following = next((line for line in lines[at + 1 :] if line.strip()), "")
            if _indent_of(following) > _indent_of(lines[at]):
                break
            lines[at] = " " * _indent_of(lines[at]) + "pass"
        return None


def walk_with_function(tree: Tree) -> Iterator[tuple[ast.AST, Function | None]]:
    """Yield each node of a tree, with the innermost function around it."""
    pending: list[tuple[ast.AST, Function | None]] = [(tree.module, None)]
    while pending:
        node, function = pending.pop()
        yield node, function
        inner = node if isinstance(node, Function) else function
        pending += [(child, inner) for child in ast.iter_child_nodes(node)][::-1]


def _parse_part(start: int, lines: Sequence[str]) -> ast.Module:
    if sum(map(len, lines)) > MAX_PARSED_CHARS:
        raise SyntaxError("the code is too long")
    if start == 0 or not _indent_of(lines[0]):
        return parse("\n" * start + "\n".join(lines))
    # A method is indented, so it needs a block around it.
    module = parse("\n" * (start - 1) + "if 1:\n" + "\n".join(lines))
    return ast.Module([each for block in module.body for each in getattr(block, "body", ())], [])


def _function_spans(lines: Sequence[str]) -> Iterator[range]:
    """Yield the indexes of the lines of each function that is not inside another."""
    start = None
    for at, line in enumerate(lines):
        text = line.lstrip()
        if not (text[:1].isidentifier() or text.startswith("@")):
            continue
        if start is not None and len(line) - len(text) <= _indent_of(lines[start]):
            yield range(start, at)
            start = None
        if start is None and text.startswith(("def ", "async def ")):
            start = at
    if start is not None:
        yield range(start, len(lines))


def _indent_of(line: str) -> int:
    return len(line) - len(line.lstrip())
