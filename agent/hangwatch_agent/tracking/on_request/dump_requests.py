"""Takes the fresh stacks that the coordinator asks for, and tells when they are in."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.jobs.job import LocalJob
from hangwatch_agent.tracking.on_request.native import take_native_stacks
from hangwatch_agent.tracking.processes.process import ProcessTracker
from hangwatch_agent.tracking.schedule import Priority

_DUMP_WAIT_S = 3.0
"""How long the answer to a request waits for Python stacks."""
_RECENT_DUMP_S = 2.0
"""A dump that is no older serves a request for which nobody waits."""


class _Pending(NamedTuple):
    """A request whose answer the coordinator waits for."""

    id: int
    processes: list[ProcessTracker]
    deadline: float
    native: Future[None] | None


class DumpRequests:
    """Queues the dumps of each request, and keeps the request until they have been taken."""

    def __init__(self, collectors: Collectors) -> None:
        self.answered = 0
        """The id of the last request that is done. The next heartbeat takes it away."""
        self._collectors = collectors
        self._pending: list[_Pending] = []

    def begin(self, request_id: int, jobs: Sequence[LocalJob], *, native: bool) -> None:
        """Begin the dumps of these jobs' ranks. With the id 0, nobody waits for the answer."""
        now, collectors = time.monotonic(), self._collectors
        ranks = [rank for job in jobs for rank in job.living]
        for rank in ranks:
            if request_id:
                collectors.sampler.request(rank.process, Priority.REQUESTED)
            elif rank.progress.works and now - rank.process.attempted_at >= _RECENT_DUMP_S:
                collectors.sampler.request(rank.process, Priority.NEEDED)
        collectors.sampler.work()
        native_stacks = None
        if native and collectors.settings.allow_native:
            native_stacks = collectors.readers.start(partial(take_native_stacks, ranks))
            native_stacks.add_done_callback(lambda _: collectors.wake())
        if request_id:
            processes = [rank.process for rank in ranks]
            self._pending.append(_Pending(request_id, processes, now + _DUMP_WAIT_S, native_stacks))

    def answer_finished(self) -> None:
        """Answer the requests in order, because an answer stands for all requests up to its own."""
        while self._pending and self._is_finished(first := self._pending[0]):
            self.answered = self._pending.pop(0).id
            if first.native:
                first.native.result()  # A bug in it must not go unseen.

    def _is_finished(self, request: _Pending) -> bool:
        is_waiting = any(map(self._collectors.sampler.is_awaited, request.processes))
        has_python_stacks = not is_waiting or time.monotonic() >= request.deadline
        return has_python_stacks and (request.native is None or request.native.done())
