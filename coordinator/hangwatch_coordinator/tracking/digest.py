"""Sums up a job in a few figures, for lists of jobs, for metrics, and for after its end."""

from collections import Counter
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.pace.steps import present_steps
from hangwatch_coordinator.explain.findings import explain
from hangwatch_coordinator.explain.wording import job_title
from hangwatch_coordinator.export.pace import age_s, pace_fields
from hangwatch_coordinator.model.documents import IncidentDocument, PaceFields, RunSummaryDocument
from hangwatch_coordinator.model.evidence import SURVEYED_RANKS, Node
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.runs import Outcome
from hangwatch_coordinator.model.terms import Activity, State
from hangwatch_coordinator.model.timing import Pace
from hangwatch_coordinator.tracking.monitor import JobMonitor


class JobView(NamedTuple):
    """A job's state at one moment. It never changes, so other threads may read it."""

    diagnosis: Diagnosis
    pace: Pace
    run: RunSummaryDocument
    open_incidents: list[IncidentDocument]

    @classmethod
    def of(cls, monitor: JobMonitor) -> "JobView | None":
        """Take a view on the engine's thread, or None of a job that is unreviewed or withdrawn."""
        if monitor.diagnosis is None or not monitor.job.nodes:
            return None
        documents = [incident.report.document for incident in monitor.incidents.open.values()]
        return cls(
            monitor.diagnosis,
            monitor.pace,
            monitor.totals.summary(),
            documents,
        )


class JobDigest(NamedTuple):
    """One job's row in a list, and its metrics. Times are on the coordinator's clock."""

    id: str
    name: str
    title: str
    known_since: float
    ended_at: float | None
    state: State
    was_stopped: bool
    """It finished because it was told to, and not by itself."""
    summary: str
    memory_warning: str
    paused_s: float
    step: int | None
    """The lowest among its ranks."""
    step_age_s: float | None
    pace: PaceFields
    run: RunSummaryDocument
    activities: dict[str, int]
    silent_nodes: list[str]
    tightest: Node | None
    """The node with the least room under its memory limit."""
    open_incidents: list[IncidentDocument]

    @classmethod
    def of(cls, view: JobView) -> "JobDigest":
        diagnosis = view.diagnosis
        job, state = diagnosis.job, diagnosis.state
        pause = diagnosis.fault if state.is_paused else None
        finding = diagnosis.fault if state is State.FAILED else pause
        counts = Counter(assessment.activity for assessment in diagnosis.assessments)
        counts[Activity.UNKNOWN] += job.world_size - len(diagnosis.assessments)
        exits = [rank.exit for rank in job.ranks if rank.exit] if diagnosis.is_over else []
        nodes = len({node.name for node in job.nodes})
        step = min(present_steps(diagnosis.assessments[:SURVEYED_RANKS]).values(), default=None)
        ended_at = max((each.at for each in exits), default=None)
        return cls(
            id=job.id,
            name=job.name,
            title=job_title(job.name, job.world_size, nodes, job.attempt),
            known_since=job.known_since,
            ended_at=ended_at,
            state=state,
            was_stopped=diagnosis.outcome is Outcome.CANCELLED,
            summary=explain(finding, job).summary if finding else "",
            memory_warning=explain(diagnosis.growth, job).summary if diagnosis.growth else "",
            paused_s=diagnosis.now - pause.since if pause else 0.0,
            step=step.value if step else None,
            step_age_s=age_s(step.at, ended_at or diagnosis.now) if step else None,
            pace=pace_fields(view.pace, diagnosis.now),
            run=view.run,
            activities={activity: counts[activity] for activity in Activity},
            silent_nodes=sorted({node.name for node in job.nodes if node.silent}),
            tightest=min(job.nodes, key=_headroom_bytes, default=None),
            open_incidents=view.open_incidents,
        )

    @property
    def headroom_bytes(self) -> int | None:
        memory = self.tightest.memory if self.tightest and self.ended_at is None else None
        return max(0, memory.limit_bytes - memory.used_bytes) if memory else None


def _headroom_bytes(node: Node) -> float:
    return node.memory.limit_bytes - node.memory.used_bytes if node.memory else float("inf")
