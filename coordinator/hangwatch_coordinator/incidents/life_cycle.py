"""Keeps one incident for each fault of a job: opens, revises and closes it."""

from collections.abc import Callable

from hangwatch_coordinator.diagnosis.attribution import attribute
from hangwatch_coordinator.diagnosis.deaths.attempts import failed_attempt
from hangwatch_coordinator.diagnosis.deaths.limits import UNWINDING_S
from hangwatch_coordinator.diagnosis.deaths.timeouts import (
    may_be_unwinding,
    was_timed_out,
)
from hangwatch_coordinator.diagnosis.ranks.progress import worked_at
from hangwatch_coordinator.explain.findings import explain, explain_abort
from hangwatch_coordinator.explain.readings import has_current_gpu
from hangwatch_coordinator.export.incident import incident_document, timestamp
from hangwatch_coordinator.incidents.evidence_file import SavedEvidence
from hangwatch_coordinator.incidents.publisher import Change
from hangwatch_coordinator.incidents.state import (
    Conclusion,
    Family,
    OpenIncident,
    Owner,
    Report,
    age_s,
)
from hangwatch_coordinator.model.attribution import FailedAttempt
from hangwatch_coordinator.model.documents import IncidentDocument
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.findings import (
    Death,
    Diagnosis,
    Finding,
    JobSlowdown,
    MemoryGrowth,
    MutualWait,
    Slowdown,
)
from hangwatch_coordinator.model.terms import WARNINGS, Cause, FaultOf, Kind, Resolution, State
from hangwatch_coordinator.storage.folders import new_id

_REVISE_S = 2.0
"""The least time between two versions of an incident."""
_FORECAST_S = 5.0
"""The least time between two forecasts of a memory warning."""
_SURVIVED_S = 30.0
"""A job that runs this long after a worker's death has got over it."""
_WARNING_GONE_S = 120.0
"""A memory warning is closed once no growth has been found for this long. A new coordinator has
as long to find an adopted slow rank again.
"""
_IDENTIFYING_RANKS = 8
"""Ranks by which a later coordinator can recognise the job."""
_LISTED_IDS = 16
_VAGUE_CAUSES = (Cause.UNKNOWN, Cause.NODE_LOST)

Publish = Callable[[Change, IncidentDocument, SavedEvidence | None], None]


class JobIncidents:
    """Turns one job's successive diagnoses into changes to its incidents."""

    def __init__(self, publish: Publish, owner: Owner) -> None:
        self.ids: list[str] = []
        self.open: dict[Family, OpenIncident] = {}
        self.deaths_after = NEVER
        self.failure: FailedAttempt | None = None
        """The job's last hang or death, unless it has got over that."""
        self.has_ended_hung = False
        self._publish, self._owner = publish, owner
        self._pause: Diagnosis | None = None
        """The last that found the job standing still, in case a timeout then ends it."""
        self._end_is_explained = self._desync_has_hung = False

    def adopt(self, report: Report, now: float) -> None:
        """Go on with an incident that an earlier coordinator opened."""
        self.ids.append(report.id)
        family = Family.of(report.conclusion.kind)
        if report.closed is None:
            # Or the next coordinator to start would take it for unowned still, and close it.
            tracking = self._owner.tracking(report.processes)
            self.open[family] = OpenIncident(report, now - age_s(report.opened), now, now)
            self._amend(self.open[family], report.document | {"tracking": tracking})
        elif (
            report.resolution is not Resolution.RECOVERED and report.conclusion.kind not in WARNINGS
        ):
            self._end_is_explained = True

    def follow(self, diagnosis: Diagnosis) -> None:
        """Open, revise or close incidents as the job's newest diagnosis calls for."""
        fault, job = diagnosis.fault, diagnosis.job
        if diagnosis.state is State.SUSPENDED:
            self._pause = None
        elif isinstance(fault, Death):
            self._follow_death(diagnosis, fault)
        elif not diagnosis.is_over:
            self._follow_hang(diagnosis, fault)
            if Family.DEATH in self.open and diagnosis.state.is_healthy:
                self._close(Family.DEATH, Resolution.RECOVERED)
        elif Family.HANG in self.open and diagnosis.state is State.FINISHED:
            self._close(Family.HANG, Resolution.RECOVERED)
        self._follow_warning(diagnosis, Family.MEMORY, diagnosis.growth)
        self._follow_warning(diagnosis, Family.SLOW, diagnosis.any_slowdown)
        self._follow_near_timeout(diagnosis)
        is_reported = self._desync_has_hung or Family.DESYNC in self.open
        if diagnosis.desync and diagnosis.state.is_healthy and not is_reported:
            self._write(diagnosis, diagnosis.desync)  # Results stay wrong, so it never recovers.
        if diagnosis.is_over and (fault is None or fault.is_due):
            was_killed = any(node.killed for node in job.nodes)
            self.close_all(Resolution.KILLED if was_killed else Resolution.ENDED)

    def close_all(self, resolution: Resolution) -> None:
        self.has_ended_hung |= Family.HANG in self.open
        self._end_is_explained |= Family.HANG in self.open or Family.DEATH in self.open
        for family in list(self.open):
            self._close(family, resolution)

    def _follow_hang(self, diagnosis: Diagnosis, hang: Finding | None) -> None:
        if not (self._pause and may_be_unwinding(self._pause, diagnosis)):
            self._pause = diagnosis if hang else None
        incident, stuck_since = self.open.get(Family.HANG), diagnosis.stuck_since
        if incident and (stuck_since is None or stuck_since > incident.opened_at):
            if incident.moved_at is None:
                incident.moved_at = diagnosis.now if _has_moved(diagnosis, incident) else None
            elif diagnosis.now - incident.moved_at >= UNWINDING_S:
                self._close(Family.HANG, Resolution.RECOVERED)
        elif hang and hang.is_due:
            # Losing sight of a hang is no new evidence about it.
            known = incident.report.conclusion.cause if incident else Cause.UNKNOWN
            if hang.cause not in _VAGUE_CAUSES or known in (Cause.UNKNOWN, hang.cause):
                self._write(diagnosis, hang)

    def _follow_death(self, diagnosis: Diagnosis, death: Death) -> None:
        """Report a death, or note it in the open hang if it is only how that hang ended."""
        if not death.is_due or self._end_is_explained:
            return
        if death.cause is not Cause.OOM_KILL and Family.DEATH not in self.open:
            pause = self._pause
            if pause and pause.fault and was_timed_out(pause, diagnosis.job, death):
                self._write(pause, pause.fault)
            if hang := self.open.get(Family.HANG):
                if not hang.was_aborted:
                    hang.was_aborted = True
                    document = hang.report.document
                    observed = [*document["observed"], explain_abort(death, diagnosis.job)]
                    self._amend(hang, document | {"observed": observed})
                return
        self._write(diagnosis, death)
        is_intact = not any(rank.exit or rank.silent for rank in diagnosis.job.ranks)
        if (
            is_intact
            and diagnosis.stuck_since is None
            and diagnosis.now > death.since + _SURVIVED_S
        ):
            self.deaths_after = diagnosis.now
            self._close(Family.DEATH, Resolution.RECOVERED)

    def _follow_warning(self, diagnosis: Diagnosis, family: Family, found: Finding | None) -> None:
        incident = self.open.get(family)
        if found:
            self._write(diagnosis, found)
        elif incident and not diagnosis.state.is_healthy:
            incident.seen_at = diagnosis.now
        elif incident and diagnosis.now - incident.seen_at > _gone_for_s(incident):
            self._close(family, Resolution.RECOVERED)

    def _follow_near_timeout(self, diagnosis: Diagnosis) -> None:
        """Keep a warning of a timeout open for as long as the wait that it is about.

        Ranks that have timed out look at work until they exit, so that time is no recovery yet.
        """
        incident, stuck_since = self.open.get(Family.TIMEOUT), diagnosis.stuck_since
        is_same_wait = incident and stuck_since is not None and stuck_since < incident.opened_at
        if diagnosis.near_timeout:
            self._write(diagnosis, diagnosis.near_timeout)
        elif incident and (is_same_wait or diagnosis.state is State.FAILED):
            incident.seen_at = diagnosis.now
        elif incident and diagnosis.now - incident.seen_at > UNWINDING_S:
            self._close(Family.TIMEOUT, Resolution.RECOVERED)

    def _write(self, diagnosis: Diagnosis, finding: Finding) -> None:
        """Publish a finding as a new incident, or as a new version if it is news."""
        family, job, now = Family.of(finding.kind), diagnosis.job, diagnosis.now
        if finding.kind is Kind.DEADLOCK and family not in self.open and Family.DESYNC in self.open:
            self.open[family] = OpenIncident(self.open.pop(Family.DESYNC).report, now, NEVER, now)
            self._desync_has_hung = True
        incident = self.open.get(family)
        change = _change(incident, diagnosis, finding) if incident else "opened"
        if incident:
            incident.seen_at, incident.was_found = now, True
        if change is None:
            return
        document = incident_document(
            diagnosis,
            finding,
            incident_id=incident.id if incident else new_id(),
            opened_at=timestamp(incident.report.opened if incident else None),
        )
        ranks = [culprit.rank for culprit in finding.culprits[:_IDENTIFYING_RANKS]]
        ranks += job.ranks[:: max(1, len(job.ranks) // _IDENTIFYING_RANKS)]
        document["tracking"] = self._owner.tracking({rank.uid for rank in ranks})
        report = Report.read(document)
        if finding.kind not in WARNINGS:
            self.failure = failed_attempt(finding, job, FaultOf(document["fault_of"]), report.id)
        if incident:
            incident.report, incident.written_at = report, now
        else:
            self.open[family] = OpenIncident(report, now, now, now, was_found=True)
            self.ids = [*self.ids, report.id][-_LISTED_IDS:]
        self._publish(change, document, SavedEvidence(job, diagnosis.thresholds, now))

    def _amend(self, incident: OpenIncident, document: IncidentDocument) -> None:
        """Publish a version of an incident that has no new verdict and no new evidence."""
        incident.report = Report.read(document)
        self._publish("refreshed", document, None)

    def _close(self, family: Family, resolution: Resolution) -> None:
        if resolution is Resolution.RECOVERED and family in (Family.HANG, Family.DEATH):
            self.failure = None
        self._publish("closed", self.open.pop(family).report.closed_document(resolution), None)


def _gone_for_s(warning: OpenIncident) -> float:
    """Return how long a warning must go unfound before it is closed."""
    if warning.report.conclusion.kind is Kind.SLOW and warning.was_found:
        return 0.0  # It stops being found only once samples have shown it to be over.
    return _WARNING_GONE_S


def _change(incident: OpenIncident, diagnosis: Diagnosis, finding: Finding) -> Change | None:
    """Return how a finding changes its open incident, or None if it needs no new version."""
    report, age = incident.report, diagnosis.now - incident.written_at
    if isinstance(finding, MemoryGrowth):
        return "refreshed" if age > max(_FORECAST_S, finding.seconds_left / 10) else None
    if age < _REVISE_S and not diagnosis.is_over:
        return None
    if Conclusion.of(finding) != report.conclusion:
        # Who is busy at one instant varies, and is not worth a new report each time.
        return None if finding.cause is report.conclusion.cause is Cause.BUSY else "revised"
    answer, told = attribute(finding, diagnosis.job), report.document
    if isinstance(finding, MutualWait) and told["suspect_nodes"] and not finding.cut:
        return None  # The signs of a cut end when TCP gives up or a port comes back, too late.
    if (answer.fault_of, list(answer.suspect_nodes)) != (told["fault_of"], told["suspect_nodes"]):
        return "revised" if answer.suspect_nodes else "refreshed"
    if answer.retry != told["retry"]:
        return "refreshed"
    if isinstance(finding, Slowdown | JobSlowdown):
        return "refreshed" if finding.measured_at > incident.written_at else None
    if isinstance(finding, MutualWait) and finding.origin and not report.document["origin"]:
        return "refreshed"
    if isinstance(finding, MutualWait) and _has_first_gpu_reading(diagnosis, told):
        return "refreshed"
    has_more = len(explain(finding, diagnosis.job).observed) > len(report.document["observed"])
    return "refreshed" if has_more or finding.confidence != report.document["confidence"] else None


def _has_first_gpu_reading(diagnosis: Diagnosis, told: IncidentDocument) -> bool:
    """Return whether a group was reported before its GPUs had been read, and now they have been."""
    unread = {group["ranks"][0] for group in told["groups"] if group["gpu"] is None}
    return bool(unread) and any(
        each.rank.rank in unread and has_current_gpu(each, diagnosis.now)
        for each in diagnosis.assessments
    )


def _has_moved(diagnosis: Diagnosis, incident: OpenIncident) -> bool:
    """Return whether a rank that stood still in the report has worked or moved since.

    The mere absence of a hang is not enough: a new agent has seen no rank stand still yet.
    """
    places = incident.report.places
    for each in diagnosis.assessments:
        place = places.get(each.rank.rank)
        if place is not None and not (each.rank.silent or each.rank.exit):
            is_elsewhere = bool(place) and each.stack is not None and each.stack.place != place
            if is_elsewhere or worked_at(each) > incident.opened_at:
                return True
    return False
