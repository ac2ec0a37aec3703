"""Stretches the thresholds for a job whose pauses have turned out to be healthy."""

from dataclasses import replace
from typing import NamedTuple

from hangwatch_coordinator.model.evidence import SURVEYED_RANKS
from hangwatch_coordinator.model.findings import Diagnosis, Hang
from hangwatch_coordinator.model.terms import Cause, State
from hangwatch_coordinator.model.thresholds import Threshold, Thresholds

_MARGIN = 1.5
"""Times the longest healthy pause."""
_MOST = 10.0
"""Times the configured threshold: one outage must not blind us for the rest of the job."""
_NOT_THE_JOBS_OWN = (Cause.NODE_LOST, Cause.UNKNOWN, Cause.STOPPED)
_INTERRUPTED = (State.UNKNOWN, State.FAILED, State.FINISHED, State.SUSPENDED)


class _Pause(NamedTuple):
    """A pause that has not ended yet."""

    since: float
    lasted_s: float


class AdaptiveThresholds:
    """One job's thresholds. A pause that ends well stretches the threshold that it ran against."""

    def __init__(self, configured: Thresholds) -> None:
        self.current = self._configured = configured
        self._pauses: dict[Threshold, _Pause] = {}

    def learn(self, diagnosis: Diagnosis) -> None:
        if diagnosis.state in _INTERRUPTED:
            self._pauses.clear()
            return
        hang, stuck_since = diagnosis.fault, diagnosis.stuck_since
        for which, pause in list(self._pauses.items()):
            if stuck_since is None or stuck_since > pause.since + pause.lasted_s / 2:
                del self._pauses[which]
                wanted = min(_MARGIN * pause.lasted_s, _MOST * self._configured[which])
                if wanted > self.current[which]:
                    self.current = replace(self.current, **{which.value: wanted})
        # A start-up happens once, and says nothing of the job's rhythm.
        has_trained = any(rank.healthy_samples for rank in diagnosis.job.ranks[:SURVEYED_RANKS])
        if isinstance(hang, Hang) and has_trained and hang.cause not in _NOT_THE_JOBS_OWN:
            self._pauses[hang.threshold] = _Pause(hang.since, diagnosis.now - hang.since)
