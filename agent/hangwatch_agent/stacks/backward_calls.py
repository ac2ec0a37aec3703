"""Finds the line at which a job calls `backward()`, for the calls that autograd makes for it.

On a GPU those calls run on autograd's own threads, so their record lacks the job's frames. And the
thread that called `backward()` has mostly run on by the time the job hangs.
"""

import ast
from collections.abc import Callable, Sequence

from hangwatch_agent.base.frames import RawFrame
from hangwatch_agent.stacks.parsing import ParsedFile, walk_with_function
from hangwatch_proto.formats.flight_recorder import BACKWARD_FRAME
from hangwatch_proto.frames.locations import locate

_METHODS = ("backward", "manual_backward")
_TRAINING_LOOPS = ("fit", "train", "step")
"""A library's function of such a name may call `backward()` for the job."""
_MAX_FILES = 16

Stacks = Sequence[Sequence[RawFrame]]
_Function = tuple[str, str]
"""The file and the name of a function."""


def backward_stack(stacks: Stacks, read_lines: Callable[[str], Sequence[str]]) -> list[RawFrame]:
    """Return a frame for `backward()`, followed by the job's frames that call it, if those show.

    The first of the stacks is where the training thread is now, and the rest are where it has been.
    Where several lines could be the one, none is given, since a wrong line would mislead.
    """
    present = stacks[0]
    if present and "/torch/autograd/" in present[0].file:
        callers = _from_innermost_own(present)
    else:
        callers = _by_source(stacks, read_lines)
    return [RawFrame(*BACKWARD_FRAME, {}, {}, {}), *callers]


def _by_source(stacks: Stacks, read_lines: Callable[[str], Sequence[str]]) -> list[RawFrame]:
    """Look in the functions that run, then in those that have run, and last in their files."""
    own = [[frame for frame in stack if _is_own(frame)] for stack in stacks]
    files = list(dict.fromkeys(frame.file for stack in own for frame in stack))[:_MAX_FILES]
    found = [call for file in files for call in _calls_in(file, read_lines(file))]
    running = set(map(_function_of, own[0]))
    seen = {_function_of(frame) for stack in own for frame in stack}
    choices = [[c for c in found if _function_of(c) in functions] for functions in (running, seen)]
    if not any(choices) and (callers := _through_library(stacks)):
        return callers
    calls = next(filter(None, choices), found)
    if len(calls) != 1:
        return []
    for stack in stacks:
        for depth, frame in enumerate(stack):
            if _function_of(frame) == _function_of(calls[0]):
                return [calls[0], *stack[depth + 1 :]]
    return calls


def _through_library(stacks: Stacks) -> list[RawFrame]:
    """Return the frames from the job's call of a library's training loop, such as `fit()`."""
    for stack in stacks:
        for depth in range(len(stack) - 1, 0, -1):
            called = stack[depth - 1]
            is_entry = _is_own(stack[depth]) and not _is_own(called)
            if is_entry and called.function in _TRAINING_LOOPS and "/optim/" not in called.file:
                return list(stack[depth:])
    return []


def _from_innermost_own(stack: Sequence[RawFrame]) -> list[RawFrame]:
    depths = (depth for depth, frame in enumerate(stack) if _is_own(frame))
    return list(stack[next(depths, len(stack)) :])


def _is_own(frame: RawFrame) -> bool:
    return not locate(frame.file).package


def _function_of(frame: RawFrame) -> _Function:
    return frame.file, frame.function


def _calls_in(file: str, lines: Sequence[str]) -> list[RawFrame]:
    """Return no calls for a file that does not all parse, since the rest may hold the right one."""
    found = []
    for tree in ParsedFile(lines).trees() if any("backward" in line for line in lines) else ():
        if tree is None or not tree.is_whole:
            return []
        for node, function in walk_with_function(tree):
            match node:
                case ast.Call(func=ast.Attribute(attr=method, end_lineno=int(line))) if (
                    method in _METHODS
                ):
                    name = function.name if function else "<module>"
                    found.append(RawFrame(file, line, name, {}, {}, {}))
    return found
