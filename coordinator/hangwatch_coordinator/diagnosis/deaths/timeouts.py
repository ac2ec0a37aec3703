"""Tells a hang that a collective's timeout ended from a death, by comparing two diagnoses."""

from hangwatch_coordinator.catalog.errors import kind_of_exception
from hangwatch_coordinator.diagnosis.deaths import limits
from hangwatch_coordinator.diagnosis.deaths.exit_codes import VICTIM_CODES
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.evidence import NEVER, Job
from hangwatch_coordinator.model.findings import Death, Diagnosis
from hangwatch_coordinator.model.terms import Activity

_TIMEOUTS = (ErrorKind.TIMED_OUT, ErrorKind.OTHER_TIMEOUT)


def may_be_unwinding(pause: Diagnosis, later: Diagnosis) -> bool:
    """Return whether the waiting ranks of a pause may just have timed out, and be about to exit.

    They have stopped waiting, though the rank that they waited for never came.
    """
    if pause.fault is None or later.now - pause.now > limits.UNWINDING_S:
        return False
    awaited = set(pause.fault.blamed)
    last = max((r.collective_at for r in later.job.ranks if r.rank in awaited), default=NEVER)
    has_fewer = len(_waiting(later)) < len(_waiting(pause))
    return has_fewer and NEVER < last < pause.now - limits.SHORTEST_TIMEOUT_S


def was_timed_out(pause: Diagnosis, job: Job, death: Death) -> bool:
    """Return whether the first rank to fail had only been waiting, for one that did not fail."""
    if not death.culprits:
        return False
    first, waiting = death.culprits[0].rank, _waiting(pause)
    if pause.fault is None or first.exit is None or first.rank not in waiting:
        return False
    awaited = set(pause.fault.blamed) - waiting.keys()
    if any(r.rank in awaited and r.exit and (r.exit.code or 0) > 0 for r in job.ranks):
        return False
    by_timeout = first.failure is None or kind_of_exception(first.failure.text) in _TIMEOUTS
    long_enough = first.exit.at - waiting[first.rank].since >= limits.SHORTEST_TIMEOUT_S
    return by_timeout and long_enough and first.exit.code in VICTIM_CODES


def _waiting(diagnosis: Diagnosis) -> dict[int, Assessment]:
    return {a.rank.rank: a for a in diagnosis.assessments if a.activity is Activity.WAITING}
