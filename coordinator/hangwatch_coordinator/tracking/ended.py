"""Remembers a digest of each job that the engine no longer follows."""

from collections import deque

from hangwatch_coordinator.tracking.digest import JobDigest, JobView
from hangwatch_coordinator.tracking.monitor import JobMonitor

KEPT_JOBS = 100


class EndedJobs:
    """The digests of the last jobs that ended, or that were lost from sight."""

    def __init__(self) -> None:
        self._digests: deque[JobDigest] = deque(maxlen=KEPT_JOBS)

    def add(self, monitor: JobMonitor) -> None:
        if view := JobView.of(monitor):
            digest = JobDigest.of(view)
            heard_at = max(live.node.heard_at for live in monitor.job.nodes)
            self._digests.append(digest._replace(ended_at=digest.ended_at or heard_at))

    def digests(self) -> list[JobDigest]:
        return list(self._digests)
