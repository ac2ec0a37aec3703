"""The live jobs in a few numbers each, for the front page and the metrics."""

import threading
import time
from collections import Counter
from concurrent import futures
from typing import NamedTuple, get_args

from hangwatch_coordinator.diagnosis.assess import Activity
from hangwatch_coordinator.diagnosis.finding import PAUSED_STATES
from hangwatch_coordinator.host import Coordinator
from hangwatch_coordinator.incidents import Look
from hangwatch_coordinator.queries import Queries
from hangwatch_coordinator.report.lines import Document
from hangwatch_coordinator.wording import job_title

MOST_JOBS = 500
_FRESH_S = 1.0
_ENGINE_WAIT_S = 5.0


class JobSummary(NamedTuple):
    id: str
    name: str
    title: str
    state: str
    summary: str
    paused_s: float
    step: int | None
    activities: dict[str, int]
    silent_nodes: int
    headroom_bytes: int | None
    open_incidents: list[Document]


class Overview(NamedTuple):
    agents: int
    states: Counter[str]
    jobs: list[JobSummary]
    """No more than MOST_JOBS: first those with an open incident, last those that are over."""
    unsaved: list[Document]

    @property
    def jobs_left_out(self) -> int:
        return self.states.total() - len(self.jobs)


class Lookout:
    """However many requests there are, the thread that detects is asked once a second."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._lock = threading.Lock()
        self._overview: Overview | None = None
        self._stale_at = 0.0

    def overview(self) -> Overview | None:
        """None if that thread does not answer."""
        with self._lock:
            if time.monotonic() >= self._stale_at:
                try:
                    self._overview = _overview(self._coordinator.ask(_glance, _ENGINE_WAIT_S))
                except futures.TimeoutError:
                    self._overview = None
                self._stale_at = time.monotonic() + _FRESH_S
            return self._overview


class _Glance(NamedTuple):
    """Only references are taken on the engine's thread. What they lead to never changes."""

    agents: int
    cases: list[tuple[Look, list[Document]]]
    unsaved: list[Document]


async def _glance(queries: Queries) -> _Glance:
    engine = queries.engine
    cases = [
        (case.look, [incident.document for incident in case.incidents.open.values()])
        for case in engine.cases.values()
        if case.look and case.job.parts
    ]
    return _Glance(len(engine.streams), cases, engine.publisher.unsaved())


def _overview(glance: _Glance) -> Overview:
    cases = sorted(glance.cases, key=lambda case: (not case[1], case[0].diagnosis.is_over))
    return Overview(
        glance.agents,
        Counter(look.diagnosis.state for look, _ in cases),
        [_summary(*case) for case in cases[:MOST_JOBS]],
        glance.unsaved,
    )


def _summary(look: Look, open_incidents: list[Document]) -> JobSummary:
    job, diagnosis = look.job, look.diagnosis
    pause = diagnosis.finding if diagnosis.state in PAUSED_STATES else None
    told = (diagnosis.finding if diagnosis.state == "failed" else pause) or diagnosis.growth
    counts = Counter(assessment.activity for assessment in diagnosis.assessments)
    counts["unknown"] += job.world_size - len(diagnosis.assessments)
    memories = [part.memory for part in job.parts if part.memory and not diagnosis.is_over]
    return JobSummary(
        job.id,
        job.name,
        job_title(job.name, job.world_size, len({part.node for part in job.parts}), job.attempt),
        diagnosis.state,
        told.summary if told else "",
        look.now - pause.since if pause else 0.0,
        min((a.step.value for a in diagnosis.assessments if a.step), default=None),
        {activity: counts[activity] for activity in get_args(Activity)},
        len({part.node for part in job.parts if part.silent}),
        min((max(0, m.limit_bytes - m.used_bytes) for m in memories), default=None),
        open_incidents,
    )
