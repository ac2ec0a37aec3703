"""Tells whether the other branches of a function could make the call that one branch makes."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator

from hangwatch_agent.stacks.blocks import Surroundings
from hangwatch_proto.frames.facts import BRANCHES
from hangwatch_proto.frames.syntax import last_name

_MAY_SYNCHRONIZE = re.compile(r"(?i)barrier|reduce|gather|scatter|broadcast|send|recv|sync|wait")


def is_one_sided(line_nodes: Iterable[ast.AST], around: Surroundings) -> bool:
    """Return whether a line is under an `if` whose other side can make no call to match its own.

    The other side is the `else`, the code after an `if` that leaves early, or another `if` of the
    function with a like call, as where one rank goes first and the rest follow.
    """
    own = [header.node for header in around.headers if header.block.kind in BRANCHES]
    if not own or any(not isinstance(node, ast.If) or node.orelse for node in own):
        return False
    if any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(own[0])):
        return False
    called = set(_called(line_nodes))
    others = _other_branches(around.scope, {header.node for header in around.headers})
    names = (name for branch in others for name in _called(ast.walk(branch)))
    return not any(name in called or _MAY_SYNCHRONIZE.search(name) for name in names)


def _other_branches(scope: ast.AST, own: Collection[ast.AST]) -> Iterator[ast.AST]:
    pending = [scope]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If | ast.Match) and node not in own:
            yield node
        else:
            pending += ast.iter_child_nodes(node)


def _called(nodes: Iterable[ast.AST]) -> Iterator[str]:
    return filter(None, (last_name(node.func) for node in nodes if isinstance(node, ast.Call)))
