"""Decides which failures are the same, and which ranks failed as early as the first.

The first question has one rule for ranks and attempts, live or in logs. The second depends on the
source, since each has its own precision. A log has no common clock, only an order between some of
its lines, so it arrives with that answer in `SavedJob.as_early`.
"""

import re
from typing import NamedTuple

from hangwatch_coordinator.catalog.errors import error_in
from hangwatch_coordinator.diagnosis.deaths.limits import NOTICING_S, SIMULTANEOUS_S
from hangwatch_coordinator.model.evidence import Exit, Failure
from hangwatch_coordinator.model.stacks import Stack

_VARYING = re.compile(r"'[^']*'|\S*[\d/]\S*")
"""Quoted values, numbers and paths, in which the messages of one error differ."""


class FaultSignature(NamedTuple):
    """What is equal where two ranks, or two attempts, have met the same fault."""

    error: str
    place: str
    """The user's line if there is one, since one fault may strike anywhere in a library."""


def fault_signature(text: str, stack: Stack | None) -> FaultSignature:
    """Return the signature of an exception: its type, its meaning and its line.

    A message may hold any data, so its words count only if neither the table nor the line tells
    which error it is. One line such as `trainer.train()` leads to all errors of a library.
    """
    innermost = next(iter(stack.frames), None) if stack else None
    frame = (stack.user_frame if stack else None) or innermost
    error = error_in(text)
    is_told = error.cause or (frame and frame == innermost)
    words = text.partition(":")[0] if is_told else _VARYING.sub("", text)
    return FaultSignature(f"{words} {error.cause}", frame.place if frame else "")


def raised_as_early(other: Failure, first: Failure) -> bool:
    """Return whether two probes noticed their exceptions too close together to give an order."""
    return other.at - first.at < NOTICING_S


def exited_as_early(other: Exit | None, first: Exit) -> bool:
    """Return whether a rank exited with the code of the first, too close to it to give an order."""
    if other is None or first.code is None or first.code < 0:
        return False
    return other.code == first.code and abs(other.at - first.at) < SIMULTANEOUS_S
