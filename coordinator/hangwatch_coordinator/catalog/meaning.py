"""What a stack says by itself, going by the libraries' entries and the text of its line."""

import re
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from itertools import takewhile
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from hangwatch_coordinator.catalog.libraries import LIBRARIES
from hangwatch_coordinator.catalog.library import MARKS_OF_THE_CALL, Mark
from hangwatch_coordinator.model.stacks import Stack, signature_of
from hangwatch_coordinator.model.terms import Wait

K = TypeVar("K")

ENTRY_FUNCTIONS = ("<module>", "_run_module_as_main", "_bootstrap")

# Calls into native code leave no frame, so the innermost line itself has to tell.
_LINE_WAITS = {
    Wait.STDIN: r"(?<![\w.])(?:input|breakpoint)\(|sys\.stdin\b",
    Wait.SLEEP: r"\bsleep\(",
    Wait.SETUP: r"store\w*\.(?:get|wait)\(",
    Wait.CHILD: r"\bos\.(?:system|wait\w*)\(",
    Wait.FILE_LOCK: r"\b(?:flock|lockf)\(",
    Wait.LOCK: r"\.acquire\(|^with [\w.\[\]]+(?:, *[\w.\[\]]+)*:",
    Wait.COLLECTIVE: r"\.wait\(|\.(?i:all_?reduce|all_?gatherv?|barrier|bcast|all_?to_?allv?)\(",
    Wait.DEVICE: r"\.(?:item|cpu|tolist|synchronize)\(",
}
_NATIVE_WAIT = re.compile(r"^c10d::.*::wait|^cuda(?:Stream|Device|Event)Synchronize|^nccl[A-Z]")
_CANCEL_HANDLER = re.compile(r"except (?:SignalException|KeyboardInterrupt)")
_CALLED = re.compile(r"(\w+)\([^()]*\)[^(]*$")
_RECEIVER = re.compile(r"(\w+)\.(?:get|put|wait|wait_for|join|acquire)\(|^with [\w.]*?(\w+):")


class StackMeaning(NamedTuple):
    """What one stack shows its thread to be doing."""

    wait: Wait
    from_line: bool
    """Read from a source line, which is weaker than a known frame."""
    call: str
    """The name of what it is in, such as `all_reduce`. Empty at the interpreter's shutdown."""
    marks: frozenset[Mark] = frozenset()
    receiver: str = ""
    """The name of the queue or lock that the user's line waits on."""
    phase: str = ""


_NO_STACK = StackMeaning(Wait.NONE, False, "")
_meanings: WeakKeyDictionary[Stack, StackMeaning] = WeakKeyDictionary()


@lru_cache(maxsize=256)  # Far quicker than the weak dictionary, which forgets nothing in use.
def meaning_of(stack: Stack | None) -> StackMeaning:
    if stack is None:
        return _NO_STACK
    meaning = _meanings.get(stack)
    if meaning is None:
        receiver = _RECEIVER.search(stack.user_frame.text) if stack.user_frame else None
        meaning = _meanings[stack] = StackMeaning(
            *_wait_of(stack),
            _marks_of(stack),
            (receiver[1] or receiver[2]) if receiver else "",
            _phase_of(stack),
        )
    return meaning


def has_mark(stack: Stack | None, mark: Mark) -> bool:
    return mark in meaning_of(stack).marks


def shows_cancel(launcher: Stack | None) -> bool:
    """Whether a launcher is stopping its ranks because it was itself told to stop."""
    headers = (header for frame in launcher.frames for header in frame.headers) if launcher else ()
    return has_mark(launcher, Mark.CANCELLED_LAUNCHER) or any(map(_CANCEL_HANDLER.match, headers))


def waits_natively(native: Stack | None) -> bool:
    """Whether a stack with native frames shows a wait for peers or for the GPU."""
    frames = native.frames if native else ()
    inner = takewhile(lambda f: not f.file.endswith((".py", ">")), frames)
    return any(_NATIVE_WAIT.search(frame.function) for frame in inner)


def _merged(tables: Iterable[Mapping[K, str]], order: Iterable[K]) -> dict[K, re.Pattern[str]]:
    tables = list(tables)
    found = {key: [table[key] for table in tables if key in table] for key in order}
    return {key: re.compile("|".join(each), re.M) for key, each in found.items() if each}


@cache
def _wait_patterns() -> tuple[dict[Wait, re.Pattern[str]], dict[Wait, re.Pattern[str]]]:
    return (
        _merged((each.waits for each in LIBRARIES), Wait),
        _merged((each.innermost_waits for each in LIBRARIES), Wait),
    )


@cache
def _mark_patterns() -> dict[Mark, re.Pattern[str]]:
    return _merged((each.marks for each in LIBRARIES), Mark)


def _marks_of(stack: Stack) -> frozenset[Mark]:
    call = signature_of(stack.library_frames)
    return frozenset(
        mark
        for mark, pattern in _mark_patterns().items()
        if pattern.search(call if mark in MARKS_OF_THE_CALL else stack.signature)
    )


def _phase_of(stack: Stack) -> str:
    rows = (row for library in LIBRARIES for row in library.phases.items())
    found = [
        (m.start(), name) for name, text in rows if (m := re.search(text, stack.signature, re.M))
    ]
    return min(found, default=(0, ""))[1]


def _wait_of(stack: Stack) -> tuple[Wait, bool, str]:
    outermost = stack.frames[-1] if stack.frames else None
    if outermost is None or (
        outermost.function == "_shutdown" and outermost.file.endswith("threading.py")
    ):
        return Wait.EXITING, False, ""
    library = stack.library_frames
    for patterns, frames in zip(_wait_patterns(), (library, library[:1]), strict=True):
        signature = signature_of(frames)
        for wait, pattern in patterns.items():
            if matches := list(pattern.finditer(signature)):
                frame = frames[signature.count("\n", 0, matches[-1].start()) % len(frames)]
                names = {Wait.BACKWARD: "backward", Wait.BARRIER: "Barrier.wait"}
                return wait, False, names.get(wait, frame.function)
    innermost = stack.frames[0]
    for wait, text_pattern in _LINE_WAITS.items():
        if match := re.search(text_pattern, innermost.text):
            return wait, True, re.sub(r"\W+", " ", match[0]).split()[-1] + "()"
    called = _CALLED.search(innermost.text)
    return Wait.NONE, False, f"{called[1]}()" if called else innermost.function
