"""Tells when a node's ranks get on so steadily that it is enough to look at them rarely."""

from collections.abc import Sequence

from hangwatch_agent.tracking.jobs.job import LocalJob
from hangwatch_agent.tracking.ranks.rank import RankTracker

_STEADY_AFTER_S = 10.0
"""By then a job's first stacks and GPU readings have been taken."""
_STEADY_ROUND_S = 3.0
"""A coordinator takes an agent for lost after 5 s without a heartbeat."""
_UNCOUNTED_AFTER_S, _UNCOUNTED_ROUND_S = 20.0, 2.0
"""The same two where a rank's calls are not counted, so that only a round can find it still."""
_READING_S = 8.0
"""Between readings of ranks whose calls are counted. A coordinator takes a rank that has made no
collective for 10 s to have left its training.
"""


class Steadiness:
    """A node is steady while every rank trains without a pause, and memory is ample.

    Probes tell of a standstill at once, and the kernel of an exit, so neither waits for a round.
    """

    def __init__(self) -> None:
        self.is_steady = self._is_counted = False
        self._unsteady_at: float | None = None

    def update(self, jobs: Sequence[LocalJob], now: float) -> None:
        ranks = [rank for job in jobs for rank in job.ranks.values()]
        if self._unsteady_at is None or not (ranks and all(_gets_on(r, now) for r in ranks)):
            self._unsteady_at = now
        self._is_counted = all(rank.probe.progress.changed_at for rank in ranks)
        needed_s = _STEADY_AFTER_S if self._is_counted else _UNCOUNTED_AFTER_S
        is_memory_ample = not any(job.memory.needs_attention for job in jobs)
        self.is_steady = is_memory_ample and now - self._unsteady_at >= needed_s

    def round_s(self, usual_s: float) -> float:
        if not self.is_steady:
            return usual_s
        return _STEADY_ROUND_S if self._is_counted else _UNCOUNTED_ROUND_S

    @property
    def reading_s(self) -> float:
        """For how long the rounds may leave the ranks unread, and go by their probes."""
        return _READING_S if self.is_steady and self._is_counted else 0.0


def _gets_on(rank: RankTracker, now: float) -> bool:
    if rank.death:
        return False
    if rank.probe.progress.changed_at:
        return rank.probe.progress.advances(now)
    return rank.is_training and rank.schedule.is_lively
