"""Describes one job as an attempt of its run."""

from hangwatch_coordinator.model.runs import AttemptDocument, Outcome
from hangwatch_coordinator.model.terms import State
from hangwatch_coordinator.tracking.monitor import JobMonitor

_KEPT_INCIDENTS = 100
_IDENTIFYING_RANKS = 8
"""Ranks by which a later coordinator can recognise the job."""


class Attempt:
    """One attempt, which is read from its job's monitor for as long as there is one."""

    def __init__(self, began_s: float, stored: AttemptDocument | None = None) -> None:
        self.began_s = began_s
        """In seconds since the epoch."""
        self.monitor: JobMonitor | None = None
        self.outcome = Outcome.UNKNOWN.value
        self._document, self._is_outdated = stored, False
        self._first_node_has_ended = False
        """The node of rank 0 prints the run's totals as it ends, even if other nodes go on."""
        self._incidents = {each["id"]: each for each in stored["incidents"]} if stored else {}
        if stored and stored["outcome"] != Outcome.RUNNING:
            self.outcome = stored["outcome"]

    @property
    def still_runs(self) -> bool:
        """Whether its ranks are heard and none has ended, so that no other job can be its retry."""
        if self.monitor is None or not self.monitor.reachable_nodes():
            return False
        return not any(rank.exit for live in self.monitor.job.nodes for rank in live.ranks)

    def resume(self, monitor: JobMonitor) -> None:
        """Go on from where an earlier monitor of the same job stopped."""
        stored = self.document()
        monitor.job.id = stored["job"]
        monitor.job.pace.ledger.resume(stored)
        monitor.incidents.has_ended_hung |= self.outcome == Outcome.HUNG
        self.monitor = monitor

    def follow(self, *, is_last_look: bool = False) -> bool:
        """Take in the job's newest diagnosis, and return whether there is news to save at once.

        After the last look nobody watches the job, so it no longer counts as running.
        """
        if self.monitor is None or (diagnosis := self.monitor.diagnosis) is None:
            return False
        if self.monitor.incidents.has_ended_hung and not diagnosis.job.has_open_hang:
            # After a timeout, a hang may be reported only by the review that finds the job over.
            diagnosis = self.monitor.diagnose(diagnosis.now)
        before = self.outcome, list(self._incidents.values()), self._first_node_has_ended
        nodes = self.monitor.job.nodes
        self._first_node_has_ended = any(0 in n.node.ranks and n.has_ended for n in nodes)
        age_s = round(diagnosis.now - self.monitor.job.started_at, 1)
        for outline in self.monitor.totals.incidents:
            known = self._incidents.get(outline["id"])
            self._incidents[outline["id"]] = {
                "id": outline["id"],
                "kind": outline["kind"],
                "cause": outline["cause"],
                "place": outline["place"],
                "resolution": outline["resolution"],
                "at_s": known["at_s"] if known else age_s,
            }
        while len(self._incidents) > _KEPT_INCIDENTS:
            del self._incidents[next(iter(self._incidents))]
        incidents = list(self._incidents.values())
        is_last = diagnosis.is_over or is_last_look or diagnosis.state is State.UNKNOWN
        self.outcome = (diagnosis.outcome if is_last else Outcome.RUNNING).value
        self._is_outdated = True
        return before != (self.outcome, incidents, self._first_node_has_ended)

    def document(self) -> AttemptDocument:
        """Return the attempt as of its last review. Its run sets `start_s`."""
        if self.monitor and (self._is_outdated or self._document is None):
            job, self._is_outdated = self.monitor.job, False
            uids = list(job.uids.values())
            self._document = AttemptDocument(
                **self.monitor.totals.time_spent(),
                job=job.id,
                world_size=job.identity[1],
                start_s=0.0,
                outcome=self.outcome,
                incidents=list(self._incidents.values()),
                processes=uids[:: 1 + len(uids) // _IDENTIFYING_RANKS],
            )
        assert self._document is not None
        return self._document | {"outcome": self.outcome}
