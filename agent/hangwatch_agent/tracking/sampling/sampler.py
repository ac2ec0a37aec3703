"""Runs stack dumps in the background: a few at a time, within the CPU budget, urgent ones first."""

import concurrent.futures
import logging
import math
import resource
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.base.errors import ErrorBoundary
from hangwatch_agent.stacks.pyspy import StackError
from hangwatch_agent.tracking.processes.process import ProcessTracker, SampledThread
from hangwatch_agent.tracking.sampling.budget import TOTAL_BURST_S, TOTAL_SHARE, CpuBudget

log = logging.getLogger(__name__)

_AT_ONCE = 2
"""How many py-spy processes run together."""
_STUCK_S = 2.0
"""A dump that has run for this long no longer keeps others waiting."""
_PROMOTE_S = 60.0
"""A routine dump that has waited for this long counts as needed."""
_LONGEST_GAP_S = 20.0
"""Between any two dumps while some are wanted, even with no budget left."""


class Priority(IntEnum):
    """How much a dump matters, least first."""

    ROUTINE = 0
    """It is unlikely to show anything new."""
    NEEDED = 1
    URGENT = 2
    """A report may be waiting for it."""
    REQUESTED = 3
    """A person is waiting for it. It is not charged to the budget, which detection needs."""


_RESERVES = {
    Priority.ROUTINE: 2 / 3,
    Priority.NEEDED: 1 / 3,
    Priority.URGENT: 0.0,
    Priority.REQUESTED: -math.inf,
}
"""The level of the budget that a dump must leave to those above it."""


@dataclass(slots=True)
class _Request:
    """A dump that is waiting for its turn."""

    priority: Priority
    weight: float
    since: float
    is_scheduled: bool
    """It is dropped if the schedule no longer calls for it."""


class _RunningDump(NamedTuple):
    """A dump that has been started."""

    request: _Request
    started_at: float
    result: Future[tuple[float, list[SampledThread]]]


class StackSampler:
    """The node's queue of stack dumps. Only the agent's loop may call it."""

    def __init__(
        self, readers: ReaderPool, errors: ErrorBoundary, on_done: Callable[[], None]
    ) -> None:
        self.budget = CpuBudget(TOTAL_BURST_S, time.monotonic())
        self._readers, self._errors, self._on_done = readers, errors, on_done
        self._queued: dict[ProcessTracker, _Request] = {}
        self._running: dict[ProcessTracker, _RunningDump] = {}
        self._started_at = time.monotonic()
        self._exempt_cpu_s = 0.0
        self._charged_cpu_s = self._cpu_s()
        self._warned: set[str] = set()

    def request(self, process: ProcessTracker, priority: Priority) -> None:
        """Queue one dump."""
        if request := self._enqueue(process, priority):
            request.priority, request.is_scheduled = max(request.priority, priority), False

    def schedule(
        self, process: ProcessTracker, priority: Priority | None, weight: float = 1.0
    ) -> None:
        """Say how much a dump is wanted now, or with None that it is not.

        Among dumps of one priority, the next is the one whose wait times its weight is greatest.
        """
        if priority is None:
            if process in self._queued and self._queued[process].is_scheduled:
                del self._queued[process]
        elif request := self._enqueue(process, priority):
            request.weight = weight
            request.priority = priority if request.is_scheduled else max(request.priority, priority)

    def exempt(self, cpu_s: float) -> None:
        """Leave out of the budget what other child processes, just ended, have cost.

        Unlike the rest, this may be called on another thread.
        """
        self._exempt_cpu_s += cpu_s

    def forget(self, process: ProcessTracker) -> None:
        self._queued.pop(process, None)

    def awaited_since(self, process: ProcessTracker) -> float | None:
        """When the dump that has not come in yet was first wanted."""
        running = self._running.get(process)
        request = running.request if running else self._queued.get(process)
        return request.since if request else None

    def work(self, wait_s: float = 0.0) -> None:
        """Take in the dumps that are done and start others, waiting for them up to `wait_s`."""
        deadline = time.monotonic() + wait_s
        while True:
            is_free = any(d.request.priority is Priority.REQUESTED for d in self._running.values())
            for process in [p for p, dump in self._running.items() if dump.result.done()]:
                with self._errors.around("a stack dump"):
                    self._take(process, self._running.pop(process))
            now = time.monotonic()
            self._settle_budget(now, is_free=is_free)
            while len(self._under_way(now)) < _AT_ONCE and (following := self._next(now)):
                self._start(following, now)
            if now >= deadline or not (results := self._under_way(now)):
                return
            concurrent.futures.wait(results, deadline - now, concurrent.futures.FIRST_COMPLETED)

    def _enqueue(self, process: ProcessTracker, priority: Priority) -> _Request | None:
        if process in self._running:
            return None
        return self._queued.setdefault(process, _Request(priority, 1.0, time.monotonic(), True))

    def _under_way(self, now: float) -> list[Future[tuple[float, list[SampledThread]]]]:
        return [dump.result for dump in self._running.values() if now - dump.started_at < _STUCK_S]

    def _cpu_s(self) -> float:
        """Not the process's time: a coordinator may share it."""
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        children_s = children.ru_utime + children.ru_stime - self._exempt_cpu_s
        return time.thread_time() + self._readers.cpu_s + children_s

    def _settle_budget(self, now: float, *, is_free: bool) -> None:
        cpu_s = self._cpu_s()
        self.budget.earn(TOTAL_SHARE, now)
        self.budget.spend(0.0 if is_free else cpu_s - self._charged_cpu_s)
        self._charged_cpu_s = max(cpu_s, self._charged_cpu_s)

    def _next(self, now: float) -> ProcessTracker | None:
        def order(process: ProcessTracker) -> tuple[Priority, float]:
            request = self._queued[process]
            waited_s = now - request.since
            least = Priority.NEEDED if waited_s > _PROMOTE_S else Priority.ROUTINE
            return max(request.priority, least), (1 + waited_s) * request.weight

        first = max(self._queued, key=order, default=None)
        if first is None or now - self._started_at > _LONGEST_GAP_S:
            return first
        return first if self.budget.level > _RESERVES[order(first)[0]] else None

    def _start(self, process: ProcessTracker, now: float) -> None:
        self._started_at = process.attempted_at = now
        result = self._readers.start(lambda: (time.monotonic(), process.sample()))
        self._running[process] = _RunningDump(self._queued.pop(process), now, result)
        result.add_done_callback(lambda _: self._on_done())

    def _take(self, process: ProcessTracker, dump: _RunningDump) -> None:
        try:
            at, sample = dump.result.result()
        except StackError as error:
            is_first_failure = not (process.should_retry or process.stack_error)
            process.fail(error)
            if dump.request.priority is Priority.REQUESTED and is_first_failure:
                self.request(process, Priority.REQUESTED)  # Most likely it was torn.
            if process.denied and process.stack_error not in self._warned:
                self._warned.add(process.stack_error)
                log.warning("cannot read the stacks of pid %d: %s", process.pid, error)
        else:
            process.take(sample, at)
