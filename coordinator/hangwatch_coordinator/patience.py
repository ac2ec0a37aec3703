"""Stretches the thresholds for a job whose pauses have turned out to be healthy."""

from dataclasses import replace

from hangwatch_coordinator.diagnosis.finding import Diagnosis
from hangwatch_coordinator.evidence import NEVER, Thresholds

_MARGIN = 1.5
_MOST = 10.0
"""Times the configured threshold: one outage must not blind us for the rest of the job."""


class Patience:
    def __init__(self, configured: Thresholds) -> None:
        self.thresholds = self._configured = configured
        self._field, self._since, self._lasted_s = "", NEVER, 0.0

    def learn(self, diagnosis: Diagnosis, now: float) -> None:
        finding, stuck_since = diagnosis.finding, diagnosis.stuck_since
        if diagnosis.state in ("unknown", "failed", "finished"):
            self._field = ""
            return
        if self._field and (stuck_since is None or stuck_since > self._since + self._lasted_s / 2):
            wanted = min(_MARGIN * self._lasted_s, _MOST * getattr(self._configured, self._field))
            if wanted > getattr(self.thresholds, self._field):
                self.thresholds = replace(self.thresholds, **{self._field: wanted})
            self._field = ""
        # A start-up happens once, and a lost node says nothing of the job's own rhythm.
        has_trained = any(a.rank.healthy_samples for a in diagnosis.assessments[:16])
        if finding and has_trained and finding.cause not in ("node_lost", "unknown", "stopped"):
            self._field = "busy_after_s" if finding.cause == "busy" else "stall_after_s"
            if finding.kind == "deadlock" and finding.is_due:
                self._field = "confirm_after_s"
            self._since, self._lasted_s = finding.since, now - finding.since
