"""Tells workers that Ray or their server ended on purpose from those that failed."""

import signal

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark
from hangwatch_coordinator.diagnosis.deaths import limits
from hangwatch_coordinator.model.evidence import Exit, Job, Rank

_CODES_AFTER_REQUEST = (0, -signal.SIGTERM, None)


def were_dismissed(job: Job, now: float) -> bool:
    """Return whether the ranks that have ended are workers that were ended on purpose.

    Ray and servers also use SIGKILL for that, but on all workers at once. One that is killed alone
    is a death, once the others have been seen to outlive it.
    """
    ended = [(rank, rank.exit) for rank in job.ranks if rank.exit]
    if not ended or not all(_may_be_dismissed(rank, ending) for rank, ending in ended):
        return False
    last_at = max(ending.at for _, ending in ended) if len(ended) == len(job.ranks) else now
    first_at = min(ending.at for _, ending in ended)
    return last_at - first_at < limits.DISMISSAL_S or (
        len(ended) == len(job.ranks) and all(_ended_on_request(ending) for _, ending in ended)
    )


def _may_be_dismissed(rank: Rank, ending: Exit) -> bool:
    is_worker = has_mark(ending.stack, Mark.WORKER)
    has_failed = rank.uncaught or any(each.is_oom for each in (ending, *rank.child_exits))
    is_killed = ending.code == -signal.SIGKILL
    return is_worker and not has_failed and (is_killed or _ended_on_request(ending))


def _ended_on_request(ending: Exit) -> bool:
    if ending.code == 1:
        return has_mark(ending.stack, Mark.DISMISSED_WITH_CODE_1)
    return ending.code in _CODES_AFTER_REQUEST
