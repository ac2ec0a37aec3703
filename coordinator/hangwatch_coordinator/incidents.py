"""One job's incidents: one for each fault, opened, revised and closed as the evidence changes."""

import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.assess import Assessment
from hangwatch_coordinator.diagnosis.finding import Diagnosis, Finding
from hangwatch_coordinator.diagnosis.steps import advanced_at
from hangwatch_coordinator.evidence import NEVER, Job, Thresholds
from hangwatch_coordinator.evidence_file import Replay
from hangwatch_coordinator.publisher import Change
from hangwatch_coordinator.report.document import incident_document, timestamp
from hangwatch_coordinator.report.groups import stack_of
from hangwatch_coordinator.report.lines import Document
from hangwatch_coordinator.store import new_incident_id

_REVISE_S = 2.0
_SURVIVED_S = 30.0
_LEVELLED_S = 120.0
_SHORTEST_TIMEOUT_S = 5.0
_UNWINDING_S = 5.0
"""A rank whose collective has timed out takes seconds to exit, and looks at work meanwhile."""
_ANCHORS = 8
_VAGUE = ("unknown", "node_lost")
_TIMEOUT = re.compile(r"time.?out|timed out", re.I)

Publish = Callable[[Change, Document, Replay | None], None]


class Look(NamedTuple):
    """One round of diagnosis."""

    job: Job
    diagnosis: Diagnosis
    thresholds: Thresholds
    now: float


@dataclass
class Incident:
    document: Document
    opened_at: float
    written_at: float = NEVER
    seen_at: float = NEVER
    """When diagnosis last found it."""
    moved_at: float | None = None
    """When a job that hung was first seen to move again."""


class JobIncidents:
    def __init__(self, publish: Publish, owner: Document) -> None:
        self.ids: list[str] = []
        self.open: dict[str, Incident] = {}
        """By family: hang, death or memory."""
        self.deaths_after = NEVER
        self._publish, self._owner = publish, owner
        self._pause: Look | None = None
        self._end_is_explained = False

    def adopt(self, document: Document, age_s: float, now: float) -> None:
        """Go on with an incident that an earlier coordinator opened."""
        self.ids.append(document["id"])
        if document["closed_at"] is None:
            family = "hang" if document["kind"] in ("deadlock", "stall") else document["kind"]
            # Or the next coordinator to start would take it for an orphan still, and close it.
            document = document | {"tracking": document["tracking"] | self._owner}
            self.open[family] = Incident(document, now - age_s, now, now)
            self._publish("refreshed", document, None)
        elif document["resolution"] != "recovered" and document["kind"] != "memory":
            self._end_is_explained = True

    def follow(self, look: Look) -> None:
        diagnosis, finding = look.diagnosis, look.diagnosis.finding
        if finding and finding.kind == "death":
            self._follow_death(look, finding)
        elif not diagnosis.is_over:
            self._follow_hang(look, finding)
            if "death" in self.open and diagnosis.state == "running":
                self._close("death", "recovered")
        elif (hang := self.open.get("hang")) and hang.moved_at is not None and _is_clean(look.job):
            self._close("hang", "recovered")
        self._follow_growth(look)
        if diagnosis.is_over and (finding is None or finding.is_due):
            self.close_all("killed" if any(part.killed for part in look.job.parts) else "ended")

    def close_all(self, resolution: str) -> None:
        self._end_is_explained |= "hang" in self.open or "death" in self.open
        for family in list(self.open):
            self._close(family, resolution)

    def _follow_hang(self, look: Look, finding: Finding | None) -> None:
        if not (self._pause and _may_be_unwinding(self._pause, look)):
            self._pause = look if finding else None
        incident, stuck_since = self.open.get("hang"), look.diagnosis.stuck_since
        if incident and (stuck_since is None or stuck_since > incident.opened_at):
            if incident.moved_at is None:
                incident.moved_at = look.now if _has_moved(look, incident) else None
            elif look.now - incident.moved_at >= _UNWINDING_S:
                self._close("hang", "recovered")
        elif finding and finding.is_due:
            # Losing sight of a hang is no new evidence about it.
            known = incident.document["cause"] if incident else "unknown"
            if finding.cause not in _VAGUE or known in ("unknown", finding.cause):
                self._write("hang", look, finding)

    def _follow_death(self, look: Look, finding: Finding) -> None:
        if not finding.is_due or self._end_is_explained:
            return
        pause = self._pause
        if finding.cause != "oom_kill" and "death" not in self.open:
            if pause and pause.diagnosis.finding and _was_timed_out(pause, look, finding):
                self._write("hang", pause, pause.diagnosis.finding)
            if incident := self.open.get("hang"):
                note = f"The job was then aborted. {finding.summary}"
                if not any(line.startswith(note[:25]) for line in incident.document["observed"]):
                    observed = [*incident.document["observed"], note]
                    incident.document = incident.document | {"observed": observed}
                    self._publish("refreshed", incident.document, None)
                return
        self._write("death", look, finding)
        intact = not any(rank.exit or rank.silent for rank in look.job.ranks)
        if intact and look.diagnosis.stuck_since is None and look.now > finding.since + _SURVIVED_S:
            self.deaths_after = look.now
            self._close("death", "recovered")

    def _follow_growth(self, look: Look) -> None:
        incident = self.open.get("memory")
        if look.diagnosis.growth:
            self._write("memory", look, look.diagnosis.growth)
        elif incident and look.diagnosis.state != "running":
            incident.seen_at = look.now
        elif incident and look.now - incident.seen_at > _LEVELLED_S:
            self._close("memory", "recovered")

    def _write(self, family: str, look: Look, finding: Finding) -> None:
        incident, now = self.open.get(family), look.now
        change: Change | None = "opened"
        if incident is None:
            identity = {"id": new_incident_id(), "opened_at": timestamp()}
            incident = self.open[family] = Incident(identity, now)
            self.ids = [*self.ids[-15:], identity["id"]]
        else:
            change = _change(incident, look, finding)
        incident.seen_at = now
        if change is None:
            return
        document = incident_document(
            look.job,
            look.diagnosis,
            finding,
            incident_id=incident.document["id"],
            opened_at=incident.document["opened_at"],
            now=now,
        )
        ranks = [culprit.rank for culprit in finding.culprits[:_ANCHORS]]
        ranks += look.job.ranks[:: max(1, len(look.job.ranks) // _ANCHORS)]
        document["tracking"] = {"processes": sorted({rank.uid for rank in ranks}), **self._owner}
        incident.document, incident.written_at = document, now
        self._publish(change, document, Replay(look.job, look.thresholds, now))

    def _close(self, family: str, resolution: str) -> None:
        self._publish("closed", closed(self.open.pop(family).document, resolution), None)


def closed(document: Document, resolution: str) -> Document:
    return document | {"closed_at": timestamp(), "resolution": resolution}


def _change(incident: Incident, look: Look, finding: Finding) -> Change | None:
    document, age_s = incident.document, look.now - incident.written_at
    if finding.kind == "memory":
        return "refreshed" if age_s > max(5, (finding.seconds_left or 0) / 10) else None
    if age_s < _REVISE_S and not look.diagnosis.is_over:
        return None
    verdict = finding.kind, finding.cause, sorted(c.rank.rank for c in finding.culprits)
    if verdict != (document["kind"], document["cause"], [c["rank"] for c in document["culprits"]]):
        # Who is busy at one instant varies, and is not worth a new report each time.
        return "revised" if not finding.cause == document["cause"] == "busy" else None
    has_more = len(finding.observed) > len(document["observed"])
    return "refreshed" if has_more or finding.confidence != document["confidence"] else None


def _has_moved(look: Look, incident: Incident) -> bool:
    """A new agent has seen no rank stand still yet, so ask for a sign of real movement."""
    assessments = {a.rank.rank: a for a in look.diagnosis.assessments}
    groups = incident.document["groups"]
    for group in [group for group in groups if group["activity"] != "working"][:16] or groups[:16]:
        place = stack_of(group["frames"]).place
        for number in group["ranks"][:16]:
            now = assessments.get(number)
            if now is None or now.rank.silent or now.rank.exit:
                continue
            elsewhere = bool(place) and now.stack is not None and now.stack.place != place
            if elsewhere or _worked_at(now) > incident.opened_at:
                return True
    return False


def _worked_at(assessment: Assessment) -> float:
    rank = assessment.rank
    main = rank.process.threads[0]
    on_gpu = max((gpu.active_at for gpu in rank.gpus), default=main.busy_at)
    return max(rank.collective_at, on_gpu, main.io_at, advanced_at(rank.process, assessment.step))


def _is_clean(job: Job) -> bool:
    return all(rank.exit and rank.exit.code == 0 for rank in job.ranks)


def _may_be_unwinding(pause: Look, look: Look) -> bool:
    """Waiters have just stopped waiting, though the rank that they waited for never came."""
    hang = pause.diagnosis.finding
    if hang is None or look.now - pause.now > _UNWINDING_S:
        return False
    were, are = (
        sum(a.activity == "waiting" for a in each.diagnosis.assessments) for each in (pause, look)
    )
    awaited = {culprit.rank.rank for culprit in hang.culprits}
    last = max((r.collective_at for r in look.job.ranks if r.rank in awaited), default=NEVER)
    return are < were and NEVER < last < pause.now - _SHORTEST_TIMEOUT_S


def _was_timed_out(pause: Look, look: Look, death: Finding) -> bool:
    """Whether the first to fail had only been waiting, for a rank that did not fail by itself."""
    first, hang = death.culprits[0].rank, pause.diagnosis.finding
    waiting = {a.rank.rank: a for a in pause.diagnosis.assessments if a.activity == "waiting"}
    if hang is None or first.exit is None or first.rank not in waiting:
        return False
    awaited = {culprit.rank.rank for culprit in hang.culprits} - waiting.keys()
    if any(r.rank in awaited and r.exit and (r.exit.code or 0) > 0 for r in look.job.ranks):
        return False
    by_timeout = first.failure is None or bool(_TIMEOUT.search(first.failure.text))
    long_enough = first.exit.at - waiting[first.rank].since >= _SHORTEST_TIMEOUT_S
    return by_timeout and long_enough and first.exit.code in (1, -signal.SIGABRT)
