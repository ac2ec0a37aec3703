"""What a stack says by itself: its wait, and what the libraries' entries find in its frames."""

import re
from functools import cache, lru_cache
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hangwatch_coordinator.catalog.libraries import LIBRARIES
from hangwatch_coordinator.catalog.library import MARKS_OF_THE_CALL, Mark
from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_coordinator.model.terms import Wait
from hangwatch_proto.frames.locations import signature_of
from hangwatch_proto.frames.waits import wait_in_frames

ENTRY_FUNCTIONS = ("<module>", "_run_module_as_main", "_bootstrap")

_NATIVE_WAIT = re.compile(r"^c10d::.*::wait|^cuda(?:Stream|Device|Event)Synchronize|^nccl[A-Z]")


class StackMeaning(NamedTuple):
    """What one stack shows its thread to be doing."""

    wait: Wait
    from_line: bool
    """The wait is that of the innermost line, which is weaker evidence than a known frame."""
    call: str
    """The name of what it is in, such as `all_reduce`. Empty at the interpreter's shutdown."""
    marks: frozenset[Mark] = frozenset()


_NO_STACK = StackMeaning(Wait.NONE, False, "")
_meanings: WeakKeyDictionary[Stack, StackMeaning] = WeakKeyDictionary()


@lru_cache(maxsize=256)  # Far quicker than the weak dictionary, which forgets nothing in use.
def meaning_of(stack: Stack | None) -> StackMeaning:
    """Return what a stack shows. It is worked out once, since thousands of ranks share one."""
    if stack is None:
        return _NO_STACK
    meaning = _meanings.get(stack)
    if meaning is None:
        meaning = _meanings[stack] = StackMeaning(*_wait_of(stack), _marks_of(stack))
    return meaning


def has_mark(stack: Stack | None, mark: Mark) -> bool:
    return mark in meaning_of(stack).marks


def signal_handler_of(stack: Stack | None) -> Frame | None:
    """Return the frame of a signal handler that has interrupted a stack, if there is one."""
    pattern = _mark_patterns()[Mark.SIGNAL_HANDLER]
    frames = stack.own_frames[::-1] if stack else ()
    handlers = (f for f in frames if f.facts.handles_signal or pattern.search(signature_of([f])))
    return next(handlers, None)


def shows_cancel(launcher: Stack | None) -> bool:
    """Return whether a launcher is stopping its ranks because it was itself told to stop."""
    handles_cancel = launcher is not None and any(f.facts.handles_cancel for f in launcher.frames)
    return handles_cancel or has_mark(launcher, Mark.CANCELLED_LAUNCHER)


def waits_natively(native: Stack | None) -> bool:
    """Return whether a stack with native frames shows a wait for peers or for the GPU."""
    frames = native.frames if native else ()
    inner = takewhile(lambda f: not f.file.endswith((".py", ">")), frames)
    return any(_NATIVE_WAIT.search(frame.function) for frame in inner)


@cache
def _mark_patterns() -> dict[Mark, re.Pattern[str]]:
    found = {mark: [each.marks[mark] for each in LIBRARIES if mark in each.marks] for mark in Mark}
    return {mark: re.compile("|".join(each), re.M) for mark, each in found.items() if each}


def _marks_of(stack: Stack) -> frozenset[Mark]:
    call = signature_of(stack.library_frames)
    return frozenset(
        mark
        for mark, pattern in _mark_patterns().items()
        if pattern.search(call if mark in MARKS_OF_THE_CALL else stack.signature)
    )


def _wait_of(stack: Stack) -> tuple[Wait, bool, str]:
    """Return the first three fields of the stack's meaning."""
    outermost = stack.frames[-1] if stack.frames else None
    if outermost is None or (
        outermost.function == "_shutdown" and outermost.file.endswith("threading.py")
    ):
        return Wait.EXITING, False, ""
    if shown := wait_in_frames(stack.frames):
        return shown.wait, False, shown.name
    innermost = stack.frames[0]
    facts = innermost.facts
    call = f"{facts.call}()" if facts.call else innermost.function
    return facts.wait, facts.wait is not Wait.NONE, call
