"""Adds up one job's run from its diagnoses, and tells it to agents whose ranks have ended."""

import json
from collections.abc import Callable, Iterable

from hangwatch_coordinator.diagnosis.ranks.progress import trained_at
from hangwatch_coordinator.export.pace import as_percent
from hangwatch_coordinator.incidents.index import place_of
from hangwatch_coordinator.model.documents import (
    EndedRunDocument,
    IncidentDocument,
    IncidentOutlineDocument,
    PeakMemoryDocument,
    RunSummaryDocument,
)
from hangwatch_coordinator.model.evidence import NEVER, SURVEYED_RANKS, Job, Rank
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.runs import RunTotalsDocument
from hangwatch_coordinator.model.terms import State
from hangwatch_coordinator.model.time_spent import TimeSpentDocument
from hangwatch_coordinator.tracking.registry import AgentStream, LiveJob
from hangwatch_proto import watch_pb2 as pb

_KEPT_INCIDENTS = 100
_NAMED_RANKS = 64
_SEEN_STILL_S = 0.3
"""A job that was seen to stand for less than this may only have been between two calls."""
_LATE_S = 2.0
"""The most by which the end of a pause is taken to follow the last reading that showed it."""


class RunTotals:
    """Keeps what a job's summary needs, in bounded space."""

    def __init__(self, job: LiveJob, save_error: Callable[[str], str | None]) -> None:
        """`save_error` tells why an incident is not on disk."""
        self._job, self._save_error = job, save_error
        self._pauses = LongestPause()
        self._peak: PeakMemoryDocument | None = None
        self._incidents: dict[str, IncidentOutlineDocument] = {}
        self._last: Diagnosis | None = None
        self.run_totals: Callable[[], RunTotalsDocument | None] = lambda: None
        """Returns the totals of all attempts of the job's run, once the job has joined one."""

    @property
    def incidents(self) -> Iterable[IncidentOutlineDocument]:
        return self._incidents.values()

    def follow(self, diagnosis: Diagnosis) -> None:
        self._last = diagnosis
        self._pauses.follow(diagnosis)
        self._follow_memory(diagnosis.job)
        self.tell_ended_nodes()

    def note_incident(self, document: IncidentDocument) -> None:
        self._incidents[document["id"]] = _outline(document)
        if len(self._incidents) > _KEPT_INCIDENTS:
            del self._incidents[next(iter(self._incidents))]

    def time_spent(self) -> TimeSpentDocument:
        """Return where the job's time has gone. The last half minute may yet be revised."""
        return self._job.pace.time_spent(self._duration_s())

    def summary(self) -> RunSummaryDocument:
        job, pace = self._job, self._job.pace.figures
        balance = pace.whole_run
        return {
            "duration_s": self._duration_s(),
            "steps": pace.steps,
            "lost_percent": balance.lost and as_percent(balance.lost),
            "lost_to": list(balance.laggards),
            "longest_pause_s": self._pauses.seconds and round(self._pauses.seconds, 1),
            "peak_memory": self._peak,
            "killed": any(live.node.killed for live in job.nodes),
            "incidents": [
                each | {"save_error": self._save_error(each["id"])}
                for each in self._incidents.values()
            ],
        }

    def _duration_s(self) -> float:
        job, ranks = self._job, self._last.job.ranks if self._last and self._last.is_over else ()
        ended_at = max((rank.exit.at for rank in ranks if rank.exit), default=job.alive_at)
        return round(max(0.0, ended_at - job.started_at), 1)

    def _follow_memory(self, job: Job) -> None:
        share = self._peak["used_bytes"] / self._peak["limit_bytes"] if self._peak else 0.0
        for node in job.nodes:
            if (memory := node.memory) and memory.used_bytes > share * memory.limit_bytes:
                share = memory.used_bytes / memory.limit_bytes
                self._peak = {
                    "node": node.name,
                    "scope": memory.scope,
                    "used_bytes": memory.used_bytes,
                    "limit_bytes": memory.limit_bytes,
                }

    def tell_ended_nodes(self, only: AgentStream | None = None) -> None:
        """Send the summary to the agents whose ranks have ended and that still list the job."""
        job = self._job
        ended = [
            live
            for live in (only.nodes.values() if only else job.nodes)
            if live.job is job
            and live.has_ended
            and live.stream.is_open
            and live.stream.nodes.get(live.key) is live
        ]
        if ended:
            summary, run = self.summary(), self.run_totals()
            document = EndedRunDocument(**summary, id=job.id, name=job.name, run=run)
            command = pb.Command(run_summary=json.dumps(document))
            for live in ended:
                live.stream.send(command)


class LongestPause:
    """The longest time in which no rank made a collective call, to about a second.

    A job's start and its shutdown are no pauses. A hang is one, however it ends.
    """

    def __init__(self) -> None:
        self.seconds: float | None = None
        """None until the job has been seen to train."""
        self._moved_at, self._still_s = NEVER, 0.0

    def follow(self, diagnosis: Diagnosis) -> None:
        ranks, fault = diagnosis.job.ranks, diagnosis.fault
        if fault and fault.is_due and diagnosis.state.is_paused:
            self._note(diagnosis.now - fault.since)
        surveyed = ranks[:: 1 + len(ranks) // SURVEYED_RANKS]
        spans = [_last_call(rank) for rank in surveyed if not rank.silent]
        if not spans or diagnosis.state is State.SUSPENDED or any(r.exit for r in surveyed):
            self._moved_at, self._still_s = NEVER, 0.0
            return
        moved_at, seen_at = max(at for at, _ in spans), min(seen for _, seen in spans)
        if moved_at > self._moved_at + self._still_s / 2 and self._moved_at > NEVER:
            # It ended between the last reading that showed it and the first call that we know of.
            unseen_s = min(_LATE_S, moved_at - self._moved_at - self._still_s)
            self._note(self._still_s + unseen_s / 2 if self._still_s > _SEEN_STILL_S else 0.0)
        self._moved_at, self._still_s = moved_at, max(0.0, seen_at - moved_at)

    def _note(self, seconds: float) -> None:
        self.seconds = max(self.seconds or 0.0, seconds)


def _last_call(rank: Rank) -> tuple[float, float]:
    """Return when a rank made its last call, and until when it is known to have made no other."""
    counts = rank.call_counts
    return (counts.changed_at, counts.read_at) if counts else (trained_at(rank), rank.observed_at)


def _outline(incident: IncidentDocument) -> IncidentOutlineDocument:
    culprits = incident["culprits"]
    return {
        "id": incident["id"],
        "kind": incident["kind"],
        "cause": incident["cause"],
        "fault_of": incident["fault_of"],
        "retry": incident["retry"],
        "suspect_nodes": incident["suspect_nodes"][:_NAMED_RANKS],
        "ranks": sorted({culprit["rank"] for culprit in culprits})[:_NAMED_RANKS],
        "place": place_of(incident) or None,
        "resolution": incident["resolution"],
        "save_error": None,
    }
