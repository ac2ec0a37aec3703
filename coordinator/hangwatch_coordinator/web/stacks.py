"""Gets current stacks for a page. They are never native ones, so no rank is paused."""

import time
from concurrent import futures
from http import HTTPStatus
from weakref import WeakKeyDictionary

from hangwatch_coordinator.tracking.digest import JobView
from hangwatch_coordinator.tracking.engine import Engine
from hangwatch_coordinator.tracking.fresh_stacks import (
    FRESH_S,
    RANKS_PER_JOB,
    await_answers,
    freshen_stacks,
    request_dump,
)
from hangwatch_coordinator.tracking.monitor import JobMonitor
from hangwatch_coordinator.web.overview import AskEngine
from hangwatch_coordinator.web.request import Refusal

_AGENT_WAIT_S = 1.5
_ENGINE_WAIT_S = 10.0


class StackRequests:
    """Asks a job's agents for stacks, at a pace that no number of readers can raise."""

    def __init__(self, ask: AskEngine) -> None:
        self._ask = ask
        self._asked_at: WeakKeyDictionary[JobMonitor, float] = WeakKeyDictionary()

    def fresh_view(self, job_id: str, rank: int | None = None) -> JobView:
        """Return a view of a job with current stacks: of this rank if one is given, else of all."""
        try:
            view: JobView | None = self._ask(
                lambda engine: self._freshen(engine, job_id, rank), _ENGINE_WAIT_S
            )
        except futures.TimeoutError:
            raise Refusal(
                "The coordinator is overloaded.", HTTPStatus.SERVICE_UNAVAILABLE
            ) from None
        if view is None:
            raise Refusal("There is no such job, or it ended too long ago to have ranks.")
        return view

    async def _freshen(self, engine: Engine, job_id: str, rank: int | None) -> JobView | None:
        monitor = next((m for job, m in engine.monitors.items() if job.id == job_id), None)
        if monitor is None:
            return None
        now = time.monotonic()
        if rank is None or len(monitor.job.uids) <= RANKS_PER_JOB:
            await freshen_stacks(engine, [monitor])
        elif now - self._asked_at.get(monitor, 0.0) >= FRESH_S:
            self._asked_at[monitor] = now
            nodes = [live for live in monitor.reachable_nodes() if rank in live.node.ranks]
            await await_answers(request_dump(nodes), now + _AGENT_WAIT_S)
            with engine.contained(monitor):
                monitor.diagnose(time.monotonic())
        return JobView.of(monitor)
