"""What a hang most likely means, and what to do about it. The first row that fits wins."""

import re
from dataclasses import dataclass

from hangwatch_coordinator.diagnosis.advice_frameworks import FRAMEWORK_ROWS
from hangwatch_coordinator.diagnosis.advice_general import CLEAN_UP_ROWS, GENERAL_ROWS, Row
from hangwatch_coordinator.stacks import Frame, Stack, signature_of


@dataclass(frozen=True)
class Situation:
    cause: str
    stack: Stack | None
    """The culprit's main thread."""
    frame: Frame | None
    """The line that is blamed."""
    other_stacks: tuple[Stack, ...] = ()
    guard: str = ""
    """The `if`, `except` or `finally` that only the culprit is under."""
    wait: str = ""
    end_stack: Stack | None = None
    target: str = ""
    """These three describe the end of the culprit's wait, which may be in a worker."""
    has_exception: bool = False
    is_decided: bool = True
    pid: int = 0


_ROWS = [*CLEAN_UP_ROWS, *FRAMEWORK_ROWS, *GENERAL_ROWS]


def advise(situation: Situation) -> tuple[list[str], list[str]]:
    """What is likely, and what to do next."""
    row = next((row for row in _ROWS if _fits(row, situation)), None)
    if row is None:
        return [], []
    words = {
        "place": situation.frame.place if situation.frame else "that line",
        "pid": situation.pid,
        "target": situation.target or "it",
    }
    return [row.likely.format(**words)] if row.likely else [], [row.next.format(**words)]


def _fits(row: Row, situation: Situation) -> bool:
    if row.cause != situation.cause or (row.raised and not situation.has_exception):
        return False
    if not situation.is_decided and (row.call or row.others or row.guard):
        return False  # These rows would take one side.
    tests = [
        (row.call, _call_of(situation.stack)),
        (row.others, "\n".join(map(_call_of, situation.other_stacks))),
        (row.guard, situation.guard),
        (row.wait, situation.wait),
        (row.target, situation.target),
        (row.end, signature_of(situation.end_stack.frames) if situation.end_stack else ""),
    ]
    return all(re.search(pattern, text, re.M) for pattern, text in tests if pattern)


def _call_of(stack: Stack | None) -> str:
    return signature_of(stack.library_frames) if stack else ""
