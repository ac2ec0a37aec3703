"""Tells whether the other branches of a function could make the call that one branch makes."""

import re
from collections.abc import Sequence

from hangwatch_agent.stacks.blocks import block_at, enclosing_blocks, indent_of

_BRANCH = re.compile(r"\s*(if|elif|else)\b")
_CALL = re.compile(r"(\w+)\(")
_MAY_SYNCHRONIZE = re.compile(r"(?i)barrier|reduce|gather|scatter|broadcast|send|recv|sync|wait")
_LEAVES = re.compile(r"\s*(?:return|continue|break)\b")


def is_one_sided(lines: Sequence[str], index: int) -> bool:
    """Return whether a line is under an `if` whose other side can make no call to match its own.

    The other side is the `else`, the code after an `if` that leaves early, or another `if` of the
    function with a like call, as where one rank goes first and the rest follow.
    """
    headers, start = enclosing_blocks(lines, index)
    own = [at for at in headers if _BRANCH.match(lines[at])]
    if not own or any(not lines[at].lstrip().startswith("if") for at in own):
        return False
    if any(_has_other_side(lines, at) for at in own):
        return False
    is_function = lines[start].lstrip().startswith(("def ", "async def "))
    scope = range(start, start + len(block_at(lines, start))) if is_function else range(len(lines))
    called = set(_CALL.findall(lines[index]))
    return not any(
        name in called or _MAY_SYNCHRONIZE.search(name)
        for at in scope
        if at not in own and _BRANCH.match(lines[at])
        for line in block_at(lines, at)
        for name in _CALL.findall(line)
    )


def _has_other_side(lines: Sequence[str], header: int) -> bool:
    block = block_at(lines, header)
    after = lines[header + len(block) : header + len(block) + 1]
    has_else = any(
        indent_of(line) == indent_of(block[0]) and line.lstrip().startswith(("else", "elif"))
        for line in after
    )
    return has_else or any(map(_LEAVES.match, block))
