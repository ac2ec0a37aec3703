"""What the modules of the table share: a short way to write a row, and parts of patterns."""

from hangwatch_coordinator.model.errors import Circumstance, ErrorKind, KnownError, Source
from hangwatch_coordinator.model.terms import FaultOf, Retry

Answer = tuple[FaultOf, Retry]
"""Whose fault an error is, and whether a retry helps."""

UNKNOWN = FaultOf.UNKNOWN, Retry.UNKNOWN
BUG = FaultOf.CODE, Retry.NO
BUG_THAT_MAY_PASS = FaultOf.CODE, Retry.UNKNOWN
BAD_SETUP = FaultOf.SETUP, Retry.NO
SETUP_THAT_MAY_PASS = FaultOf.SETUP, Retry.UNKNOWN
BAD_MACHINE = FaultOf.MACHINE, Retry.ELSEWHERE
PREEMPTED = FaultOf.SCHEDULER, Retry.YES
OUTAGE = FaultOf.NETWORK, Retry.YES
OUTAGE_THAT_MAY_LAST = FaultOf.NETWORK, Retry.UNKNOWN

TYPE = r"^(?:[\w.]+: )?(?:[\w.]+\.)?"
"""Stands before an exception's type: any type that wraps it, and its module as a log gives it."""
AFTER_NAN = (
    "Resume from an earlier checkpoint, with a lower learning rate or bf16, and check the data of "
    "that step. If it always happens on the same GPU, suspect that GPU."
)
NCCL_WARNING = ("NCCL WARN",)
"""The trigger of the rows that NCCL also prints as a line of its own."""


def row(
    pattern: str,
    answer: Answer = UNKNOWN,
    cause: str = "",
    advice: str = "",
    *,
    source: Source = Source.EXCEPTION,
    kind: ErrorKind = ErrorKind.OWN,
    only_if: Circumstance | None = None,
    triggers: tuple[str, ...] = (),
) -> KnownError:
    """Return a row whose pattern is looked for in the text of an error, or in another source."""
    return KnownError(source, pattern, kind, cause, advice, *answer, only_if, triggers)
