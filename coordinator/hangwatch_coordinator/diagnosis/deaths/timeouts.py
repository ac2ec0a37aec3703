"""Tells a hang that a collective's timeout ended from a death, by comparing two diagnoses."""

import signal

from hangwatch_coordinator.catalog.errors import TIMEOUT_ERROR
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.evidence import NEVER, Job
from hangwatch_coordinator.model.findings import Death, Diagnosis
from hangwatch_coordinator.model.terms import Activity

UNWINDING_S = 5.0
"""A rank whose collective has timed out takes seconds to exit, and looks at work meanwhile."""
_SHORTEST_TIMEOUT_S = 5.0


def may_be_unwinding(pause: Diagnosis, later: Diagnosis) -> bool:
    """Waiters have just stopped waiting, though the rank that they waited for never came."""
    if pause.fault is None or later.now - pause.now > UNWINDING_S:
        return False
    awaited = set(pause.fault.blamed)
    last = max((r.collective_at for r in later.job.ranks if r.rank in awaited), default=NEVER)
    has_fewer = len(_waiting(later)) < len(_waiting(pause))
    return has_fewer and NEVER < last < pause.now - _SHORTEST_TIMEOUT_S


def was_timed_out(pause: Diagnosis, job: Job, death: Death) -> bool:
    """Whether the first to fail had only been waiting, for a rank that did not fail by itself."""
    first, waiting = death.culprits[0].rank, _waiting(pause)
    if pause.fault is None or first.exit is None or first.rank not in waiting:
        return False
    awaited = set(pause.fault.blamed) - waiting.keys()
    if any(r.rank in awaited and r.exit and (r.exit.code or 0) > 0 for r in job.ranks):
        return False
    by_timeout = first.failure is None or bool(TIMEOUT_ERROR.search(first.failure.text))
    long_enough = first.exit.at - waiting[first.rank].since >= _SHORTEST_TIMEOUT_S
    return by_timeout and long_enough and first.exit.code in (1, -signal.SIGABRT)


def _waiting(diagnosis: Diagnosis) -> dict[int, Assessment]:
    return {a.rank.rank: a for a in diagnosis.assessments if a.activity is Activity.WAITING}
