"""One look at a process in /proc. This is the part that can hang, so it changes no state."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hangwatch_agent.linux import freezer, kernel_view, procfs, sockets

_ACTIVE_S = 60.0
"""A thread that has run within this time is read first."""
_ROUNDING_S = 2e-7
"""Less than the shortest run of a thread."""
_RELIST_CPU_NS, _RELIST_S = 2_000_000, 20.0
"""A process's sockets are listed again once it has run for this long, or after so many seconds.

That is the slowest part of a reading, and an idle worker wakes every few seconds to open nothing.
"""


class Scope(NamedTuple):
    """Which threads of a process to read."""

    detailed: bool
    """All threads and sockets, and not only the `followed` threads."""
    followed: frozenset[int] = frozenset()
    viewed: frozenset[int] = frozenset()
    """If `detailed`, also what these threads and the main one wait on."""


class SocketList(NamedTuple):
    """The sockets that a process had open at one moment."""

    inodes: Sequence[int] = ()
    polled_inodes: set[int] | None = None
    at: float = -math.inf
    cpu_ns: int = 0


_NO_SOCKETS = SocketList()


@dataclass(slots=True)
class ThreadReading:
    """The kernel's counters for one thread."""

    schedule: procfs.Schedule
    io_bytes: int = 0
    view: kernel_view.KernelView | None = None


@dataclass(slots=True)
class ProcessReading:
    """The kernel's counters for one process, at one moment."""

    at: float
    scope: Scope
    cpu_ns: int | None
    stat: procfs.Stat
    rss_bytes: int
    anonymous_bytes: int
    io_bytes: int = 0
    is_frozen: bool = False
    threads: dict[int, ThreadReading] = field(default_factory=dict)
    active_threads: dict[int, float] = field(default_factory=dict)
    """When each thread that has run lately was last seen to have run."""
    sockets: SocketList = _NO_SOCKETS

    @property
    def unexplained_cpu_s(self) -> float:
        """The run time of the process less that of the threads in this reading."""
        return (self.cpu_ns or 0) / 1e9 - math.fsum(t.schedule.run_s for t in self.threads.values())


def read_process(pid: int, scope: Scope, last: ProcessReading | None = None) -> ProcessReading:
    """Read a process. What has not run since `last` cannot have changed, and is not read again."""
    at, cpu_ns, stat = time.monotonic(), procfs.cpu_ns(pid), procfs.stat(pid)
    if last and last.stat.state != stat.state:
        last = None
    if last and cpu_ns and (last.cpu_ns, last.scope) == (cpu_ns, scope) and stat.state != "R":
        reading = replace(last, at=at, stat=stat)
    else:
        reading = ProcessReading(at, scope, cpu_ns, stat, *procfs.memory(pid))
        if not scope.detailed:
            _read_threads(pid, scope.followed, reading, last)
        else:
            _read_all_threads(pid, reading, last)
            reading.io_bytes = procfs.io_bytes(f"/proc/{pid}")
            reading.sockets = _list_sockets(pid, reading, last.sockets if last else _NO_SOCKETS)
    if (main := reading.threads.get(pid)) and main.view:
        reading.is_frozen = freezer.is_frozen(pid, main.view)
    return reading


def _read_all_threads(pid: int, reading: ProcessReading, last: ProcessReading | None) -> None:
    """Read the active threads, and the rest only if those do not explain the new run time."""
    if (
        last
        and last.cpu_ns
        and (last.scope, last.stat.threads) == (reading.scope, reading.stat.threads)
    ):
        reading.threads = dict(last.threads)
        _read_threads(pid, {pid, *last.active_threads}, reading, last)
        if abs(reading.unexplained_cpu_s - last.unexplained_cpu_s) < _ROUNDING_S:
            return
    reading.threads = {}
    _read_threads(pid, procfs.thread_ids(pid), reading, last)


def _read_threads(
    pid: int, tids: Iterable[int], reading: ProcessReading, last: ProcessReading | None
) -> None:
    known, active = (last.threads, last.active_threads) if last else ({}, {})
    for tid in tids:
        try:
            thread = reading.threads[tid] = _read_thread(pid, tid, reading.scope, known.get(tid))
        except OSError:  # It has just ended.
            reading.threads.pop(tid, None)
            continue
        has_run = tid in known and known[tid].schedule != thread.schedule
        if has_run or (thread.view and thread.view.state == "R"):
            reading.active_threads[tid] = reading.at
        elif tid in active and reading.at - active[tid] < _ACTIVE_S:
            reading.active_threads[tid] = active[tid]


def _read_thread(pid: int, tid: int, scope: Scope, last: ThreadReading | None) -> ThreadReading:
    schedule = procfs.schedule(pid, tid)
    if tid != pid and not (scope.detailed and tid in scope.viewed):
        return ThreadReading(schedule)
    has_slept_on = last and last.schedule == schedule and last.view and last.view.state != "R"
    if scope.detailed and last and has_slept_on:
        return last
    io_bytes = procfs.io_bytes(f"/proc/{pid}/task/{tid}")
    return ThreadReading(schedule, io_bytes, kernel_view.look(pid, tid) if scope.detailed else None)


def _list_sockets(pid: int, reading: ProcessReading, last: SocketList) -> SocketList:
    has_hardly_run = reading.cpu_ns and reading.cpu_ns - last.cpu_ns < _RELIST_CPU_NS
    if has_hardly_run and reading.at - last.at < _RELIST_S:
        return last
    inodes: list[int] = []
    try:
        descriptors = procfs.descriptors(pid)
        inodes = [n for n in map(sockets.inode_of, descriptors.values()) if n is not None]
        polled = sockets.polled_inodes(pid, descriptors)
    except OSError:  # Closed to us, or it has just closed an event loop.
        return SocketList(inodes)
    return SocketList(inodes, polled, reading.at, reading.cpu_ns or 0)
