"""Finds the line of a job's source that logs a key with Lightning's `log` or `log_dict`."""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from hangwatch_agent.stacks.parsing import ParsedFile, Tree, walk_with_function

_FIELD = re.compile(r"\{[^{}]*\}|%[sd]")
"""A place in a string that `format` or `%` fills in."""
_KEY_CHARS = 200
_SHORTEST_FRAGMENT = 3
"""A string with fewer fixed characters than this could make almost any key."""


class KeyLine(NamedTuple):
    """A line that may log a key."""

    is_in_call: bool
    """The key is written out among the arguments of a call that logs."""
    is_in_hook: bool
    matched_chars: int
    syncs: bool
    line: int
    function: str

    @property
    def likelihood(self) -> tuple[bool, bool, int, bool]:
        return self.is_in_call, self.is_in_hook, self.matched_chars, self.syncs


class _Function(NamedTuple):
    line: int = 0
    name: str = "<module>"


class _LogCall(NamedTuple):
    line: int
    syncs: bool
    function: _Function


class _Literal(NamedTuple):
    """A string in the source, with what surrounds it."""

    pieces: list[str]
    """Its text between the parts that are filled in or added at run time."""
    line: int
    call: _LogCall | None
    function: _Function


class LoggedKeys:
    """The strings of one source file that could be logged keys."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._functions: set[_Function] = set()
        self._calls: list[_LogCall] = []
        self._literals: list[_Literal] = []
        for tree in filter(None, ParsedFile(lines).trees()):
            self._collect(tree)

    def find(self, key: str, hook_line: int) -> KeyLine | None:
        """Return the likeliest line, given the one where the hook's definition starts."""
        hook = min((each for each in self._functions if each.line >= hook_line), default=None)
        found = []
        for pieces, line, call, function in self._literals:
            if (call or function == hook) and (matched := _matched_chars(pieces, key)):
                at, syncs = (call.line, call.syncs) if call else (line, False)
                found.append(
                    KeyLine(bool(call), function == hook, matched, syncs, at, function.name)
                )
        return max(found, key=lambda one: one.likelihood, default=None) or self._only_call_in(hook)

    def _only_call_in(self, hook: _Function | None) -> KeyLine | None:
        """Return the hook's one call that names no key, such as `self.log_dict(metrics)`."""
        named = {literal.call for literal in self._literals}
        calls = [call for call in self._calls if call.function == hook and call not in named]
        if len(calls) != 1:
            return None
        return KeyLine(False, True, 0, False, calls[0].line, calls[0].function.name)

    def _collect(self, tree: Tree) -> None:
        """A node comes before those inside it, so it can leave notes on them."""
        call_around: dict[ast.AST, _LogCall] = {}
        joined: set[ast.AST] = set()
        no_keys: set[ast.AST] = set()
        for node, around in walk_with_function(tree):
            function = _Function(around.lineno, around.name) if around else _Function()
            self._functions.add(function)
            call = call_around.get(node)
            match node:
                case ast.Call(func=ast.Attribute(attr="log" | "log_dict", end_lineno=int(line))):
                    syncs = any(each.arg == "sync_dist" for each in node.keywords)
                    self._calls.append(call := _LogCall(line, syncs, function))
                case ast.BinOp(op=ast.Add()):
                    joined |= {node.left, node.right}
                case ast.Subscript(slice=part, ctx=ast.Load()):
                    no_keys.add(part)
                case ast.keyword(arg="reduce_fx", value=part):
                    no_keys.add(part)
                case ast.JoinedStr() | ast.Constant(value=str()) if node not in no_keys:
                    pieces = _FIELD.split(_as_format(node)[:_KEY_CHARS])
                    pieces = ["", *pieces, ""] if node in joined else pieces
                    self._literals.append(_Literal(pieces, node.lineno, call, function))
            if isinstance(node, ast.JoinedStr):
                no_keys.update(node.values)
            if call:
                call_around |= dict.fromkeys(ast.iter_child_nodes(node), call)


def _as_format(string: ast.JoinedStr | ast.Constant) -> str:
    parts = string.values if isinstance(string, ast.JoinedStr) else [string]
    return "".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in parts)


def _matched_chars(pieces: Sequence[str], key: str) -> int:
    """Return how much of the key a literal spells out, or 0 if it cannot make that key."""
    fixed = sum(map(len, pieces))
    if "".join(pieces) == key and key in pieces:
        return len(key) + 1
    if len(pieces) == 1 or fixed < _SHORTEST_FRAGMENT or not key.startswith(pieces[0]):
        return 0
    at = len(pieces[0])
    for piece in pieces[1:-1]:
        if (at := key.find(piece, at)) < 0:
            return 0
        at += len(piece)
    return fixed if key[at:].endswith(pieces[-1]) else 0
