"""What a hang most likely means, and what to do about it. The first row that fits wins."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hangwatch_coordinator.catalog.advice import FIRST_ADVICE
from hangwatch_coordinator.catalog.libraries import LIBRARIES
from hangwatch_coordinator.model.advice import Advice, Fact
from hangwatch_coordinator.model.assessment import WaitLink
from hangwatch_coordinator.model.stacks import Frame, Stack, signature_of
from hangwatch_coordinator.model.terms import Cause


@dataclass(frozen=True)
class Situation:
    """What the conditions of `Advice` are checked against."""

    cause: Cause
    stack: Stack | None
    """The stack of the culprit's training thread."""
    frame: Frame | None
    """The line that is blamed."""
    facts: Collection[Fact] = ()
    other_stacks: tuple[Stack, ...] = ()
    end: WaitLink | None = None
    """Where the culprit's wait ends, which may be in a worker."""
    is_decided: bool = True
    pid: int = 0


def advise(situation: Situation, general: Sequence[Advice]) -> tuple[list[str], list[str]]:
    """Return what is likely, and what to do next. `general` applies if no library's row fits."""
    tables = (FIRST_ADVICE, *(library.advice for library in LIBRARIES))
    rows = [*(row for table in tables for row in table.get(situation.cause, ())), *general]
    row = next((row for row in rows if _fits(row, situation)), None)
    if row is None:
        return [], []
    words = {
        "place": situation.frame.place if situation.frame else "that line",
        "pid": situation.pid,
        "target": (situation.end and situation.end.thread.target) or "it",
    }
    return [row.likely.format(**words)] if row.likely else [], [row.next.format(**words)]


def _fits(row: Advice, situation: Situation) -> bool:
    end = situation.end
    if any(fact not in situation.facts for fact in row.facts):
        return False
    if row.wait and (end is None or end.wait is not row.wait):
        return False
    if not situation.is_decided and (row.call or row.others):
        return False  # These rows would take one side.
    tests = [
        (row.call, _call_of(situation.stack)),
        (row.others, "\n".join(map(_call_of, situation.other_stacks))),
        (row.target, end.thread.target if end else ""),
        (row.end, signature_of(end.thread.stack.frames) if end and end.thread.stack else ""),
    ]
    return all(re.search(pattern, text, re.M) for pattern, text in tests if pattern)


def _call_of(stack: Stack | None) -> str:
    return signature_of(stack.library_frames) if stack else ""


def facts_that_hold(truths: Mapping[Fact, object]) -> frozenset[Fact]:
    return frozenset(fact for fact, truth in truths.items() if truth)
