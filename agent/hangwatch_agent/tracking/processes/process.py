"""Everything known about one process: a rank, or one of its descendants."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hangwatch_agent.base.frames import RawThread
from hangwatch_agent.linux import procfs
from hangwatch_agent.linux.readings import ProcessReading, Scope, read_process
from hangwatch_agent.linux.sockets import Connection
from hangwatch_agent.probe.client import ProbeLink
from hangwatch_agent.probe.facts import Step
from hangwatch_agent.stacks import pyspy
from hangwatch_agent.stacks.peers import peer_of
from hangwatch_agent.stacks.source import SourceReader, Stack
from hangwatch_agent.tracking.processes.counters import Counters
from hangwatch_agent.tracking.processes.routes import RouteTracker
from hangwatch_agent.tracking.processes.thread import (
    BULK_BYTES_PER_S,
    BUSY_SHARE,
    LONGEST_WINDOW_S,
    ThreadTracker,
    postponed,
)
from hangwatch_proto.formats.values import clean
from hangwatch_proto.frames.locations import is_debugger

_WAITING_MODULES = re.compile(r"/(?:threading|queue|futures/_base)\.py$")
"""Files in whose frames `self` or `lock` is the object that a thread waits on."""
_FAILURES_TO_REPORT = 3
"""How many dumps in a row must fail before that is reported."""
_ENTRIES = ("<module>", "_run_module_as_main", "_bootstrap")
"""The outermost functions of a program that has not begun to shut down."""
_SHORTEST_WINDOW_S = 0.5
"""Work is averaged over at least this long, because CPU time comes in ticks."""
_CHATTER_SHARE = 1 / 32
"""A connection that moves less than this share of the bulk rate only polls. A TCPStore's host has
one from every rank, hung or not, and together they would pass for bulk data.
"""
UNMATCHED_IDS = 1 << 31
"""Python threads that /proc cannot be searched for get ids from here on, which no real one has."""


class SampledThread(NamedTuple):
    """One Python thread of a dump, under the id by which we know it."""

    id: int
    raw: RawThread
    stack: Stack


class _Work(NamedTuple):
    """What a thread has done between two readings."""

    cpu_s: float
    io_bytes: int


class ProcessTracker:
    """Follows one process through its readings and stack dumps."""

    def __init__(self, pid: int, stat: procfs.Stat, sources: SourceReader, at: float) -> None:
        self.pid, self.stat, self.started_at = pid, stat, stat.started_at
        self.state = stat.state
        """The letter from /proc, or T if a cgroup freezer holds it."""
        self.main = ThreadTracker(pid, at)
        self.threads = {pid: self.main}
        self.python_threads = [self.main]
        self.counters = Counters()
        self.last_in_program: tuple[Stack | None, float] = None, 0.0
        """The main thread's last stack from before the interpreter began to shut down."""
        self.revision = 0
        """Rises with every change."""
        self.observed_at = at
        self.attempted_at = 0.0
        """When its last dump began."""
        self.debugger_at = self.terminal_at = 0.0
        """When a thread was last seen in a debugger, and reading a terminal."""
        self.rss_bytes = self.anonymous_bytes = self.inherited_bytes = 0
        self.busy_at = self.native_busy_at = self.io_at = self.traffic_at = 0.0
        self.routes = RouteTracker()
        self.stack_error = ""
        self.denied = self.has_remote_peers = False
        self.needs_exit_poll = False
        """It has no pidfd, and its exit has not been noticed yet."""
        self.probe: ProbeLink | None = None
        """The link to its probe, if it is a rank. The link need not be connected."""
        self.probe_thread = 0
        """The id of the probe's thread, whose work is not the job's. 0 if there is none."""
        self.background_threads: frozenset[int] = frozenset()
        """Those that serve the store or watch over NCCL, and run whether or not the job does."""
        self.sources = sources
        self._failures, self._was_from_probe = 0, False
        self._steps: Sequence[Step] = ()
        self._last: ProcessReading | None = None
        self._last_detailed: ProcessReading | None = None
        self._viewed = frozenset([pid])
        self._socket_bytes: dict[int, int] = {}
        self._unstopped_at = at

    @property
    def own_bytes(self) -> int:
        return max(0, self.anonymous_bytes - self.inherited_bytes)

    @property
    def is_stopped(self) -> bool:
        """Whether a signal, a tracer or a freezer holds it."""
        return self.state in "Tt"

    @property
    def should_retry(self) -> bool:
        return self._failures > 0 and not self.stack_error

    def read(self, *, detailed: bool, followed: Collection[int] = ()) -> ProcessReading:
        """Read it in /proc. This runs on a reader thread, and changes nothing."""
        scope = Scope(detailed, frozenset(followed), self._viewed | {self.probe_thread})
        reading = read_process(self.pid, scope, self._last_detailed if detailed else self._last)
        if reading.stat.start_ticks != self.stat.start_ticks:
            raise ProcessLookupError("the pid has been reused")
        return reading

    def observe(self, reading: ProcessReading, connections: Mapping[int, Connection]) -> float:
        """Take in a reading. Returns how long it had been stopped, if it has just resumed."""
        last, at, stopped_s = self._last, reading.at, self._follow_state(reading)
        self._last, self.stat, self.observed_at = reading, reading.stat, at
        self.revision += 1
        if not reading.stat.is_dying:
            self.rss_bytes, self.anonymous_bytes = reading.rss_bytes, reading.anonymous_bytes
        self._observe_threads(reading, last)
        if not self.main.ran_since_sample:
            self.counters.backdate(self.main.ran_at)
        elapsed = min(at - last.at, LONGEST_WINDOW_S) if last else at - self.started_at
        window = max(elapsed, _SHORTEST_WINDOW_S)
        cpu_s = reading.stat.cpu_s - (last.stat.cpu_s if last else 0)
        if cpu_s - self._probe_work(reading, last).cpu_s >= BUSY_SHARE * window:
            self.busy_at = at
        if reading.scope.detailed:
            self._last_detailed = reading
            comparable = last if last and last.scope.detailed else None
            self._observe_data(reading, comparable, connections, BULK_BYTES_PER_S * window)
            self._attribute_work(reading)
        else:
            self._socket_bytes = {}
            self.routes.observe({}, at)
        return stopped_s

    def take_steps(self, steps: Sequence[Step]) -> None:
        """Take in the step counters that the probe has read, unless it has told nothing new."""
        if steps is not self._steps:
            self._steps, main = steps, self.main
            self.revision += 1
            if (changed_at := self.counters.take_steps(steps, main.stack or ())) and main.stack:
                main.frozen_since = max(main.frozen_since, changed_at)

    def discount(self, gap_s: float, until: float) -> None:
        """Take a suspension out of how long it has stood still."""
        self.revision += 1
        self.busy_at = postponed(self.busy_at, gap_s, until)
        self.native_busy_at = postponed(self.native_busy_at, gap_s, until)
        self.io_at = postponed(self.io_at, gap_s, until)
        self.traffic_at = postponed(self.traffic_at, gap_s, until)
        self.counters.discount(gap_s, until)
        for thread in self.threads.values():
            thread.discount(gap_s, until)

    def take(self, sample: list[SampledThread], at: float, *, from_probe: bool) -> None:
        """Take in a dump, whose first thread is the main one."""
        self._failures, self.stack_error, self.denied = 0, "", False
        self.revision += 1
        main = sample[0]
        changed = self.counters.update(main.raw.frames, main.stack, at)
        is_new_item = self.counters.meets_new_item(main.raw.frames, main.stack)
        if is_new_item and from_probe == self._was_from_probe:  # Each source hashes in its own way.
            self.main.forget_places()
        self._was_from_probe = from_probe
        if main.stack and (main.stack[-1].function in _ENTRIES or not self.last_in_program[0]):
            self.last_in_program = main.stack, at
        if any(map(is_debugger, {f.file for each in sample for f in each.raw.frames})):
            self.debugger_at = at
        self.python_threads, holders = [], _holders_of_objects(sample)
        for sampled in sample:
            if sampled.id == self.pid and sampled is not main:
                continue
            if sampled.id not in self.threads:
                self.threads[sampled.id] = ThreadTracker(sampled.id, at)
            thread = self.threads[sampled.id]
            thread.name = self.sources.masker.name(sampled.raw.name)
            thread.handle = sampled.raw.handle
            awaited = {tid for each in _awaited_objects(sampled) for tid in holders[each]}
            thread.awaits = sorted(awaited - {sampled.id})
            thread.peer = peer_of(sampled.raw.frames)
            thread.take(sampled.stack, at, counters_changed=changed and sampled is main)
            self.python_threads.append(thread)
        self._viewed = frozenset(thread.id for thread in self.python_threads)

    def fail(self, error: pyspy.StackError) -> None:
        """Note a failed dump. One in fifty of a running process is torn, so one means nothing."""
        self._failures += 1
        self.revision += 1
        self.denied = isinstance(error, pyspy.Denied)
        if self.denied or self._failures >= _FAILURES_TO_REPORT:
            self.stack_error = clean(str(error))

    def _follow_state(self, reading: ProcessReading) -> float:
        was_stopped, stopped_s = self.is_stopped, 0.0
        self.state = "T" if reading.is_frozen else reading.stat.state
        if not self.is_stopped:
            if was_stopped:
                stopped_s = reading.at - self._unstopped_at
                self.discount(stopped_s, reading.at)
            self._unstopped_at = reading.at
        return stopped_s

    def _probe_work(self, reading: ProcessReading, last: ProcessReading | None) -> _Work:
        """Return what the probe's thread has done, such as paging in torch to read a record."""
        new, old = (each and each.threads.get(self.probe_thread) for each in (reading, last))
        if not (new and old):
            return _Work(0.0, 0)
        return _Work(new.schedule.run_s - old.schedule.run_s, new.io_bytes - old.io_bytes)

    def _observe_threads(self, reading: ProcessReading, last: ProcessReading | None) -> None:
        for tid, each in reading.threads.items():
            if tid not in self.threads:
                self.threads[tid] = ThreadTracker(tid, reading.at)
            is_continuous = last is not None and tid in last.threads
            self.threads[tid].observe(each, reading.at, is_continuous=is_continuous)
            if each.view and each.view.reads_terminal:
                self.terminal_at = reading.at

    def _attribute_work(self, reading: ProcessReading) -> None:
        """Forget the threads that have ended, and tell the work of Python's from native work."""
        at, unmatched = reading.at, [t for t in self.python_threads if t.id >= UNMATCHED_IDS]
        living = reading.threads.keys() - {self.probe_thread} - self.background_threads
        self.threads = {self.pid: self.main} | {tid: self.threads[tid] for tid in living}
        if any(thread.busy_at == at for thread in self.threads.values()):
            self.busy_at = at
            if all(thread.busy_at != at for thread in self.python_threads):
                self.native_busy_at = at
        if unmatched:
            candidates = [t for t in self.threads.values() if t.id not in self._viewed]
            for thread in unmatched:
                thread.assume_any_of(candidates, self.io_at)
                self.threads[thread.id] = thread
        self.python_threads = [t for t in self.python_threads if t.id in self.threads]

    def _observe_data(
        self,
        reading: ProcessReading,
        last: ProcessReading | None,
        connections: Mapping[int, Connection],
        bulk_bytes: float,
    ) -> None:
        probe_bytes = self._probe_work(reading, last).io_bytes
        if last and reading.io_bytes - last.io_bytes - probe_bytes >= bulk_bytes:
            self.io_at = reading.at
        inodes, polled_inodes = reading.sockets.inodes, reading.sockets.polled_inodes
        own = {inode: connections[inode] for inode in inodes if inode in connections}
        moved = {i: c.moved_bytes - self._socket_bytes.get(i, 0) for i, c in own.items()}
        moved = {i: count for i, count in moved.items() if count >= _CHATTER_SHARE * bulk_bytes}
        if last and sum(moved.values()) >= bulk_bytes:
            self.traffic_at = reading.at
            polled = moved if polled_inodes is None else polled_inodes
            if sum(moved.get(inode, 0) for inode in polled) >= bulk_bytes:
                self.native_busy_at = reading.at
        self._socket_bytes = {inode: connection.moved_bytes for inode, connection in own.items()}
        self.has_remote_peers = any(connection.remote for connection in own.values())
        if self.routes.observe(own, reading.at):  # However little it is, the wait for it is over.
            self.traffic_at = self.native_busy_at = reading.at


def _awaited_objects(waiter: SampledThread) -> set[int]:
    """Return the addresses of the queue, event, lock or thread that it waits on."""
    awaited: set[int] = set()
    for frame in waiter.raw.frames:
        if not _WAITING_MODULES.search(frame.file) or frame.function == "run":
            break
        awaited.update(frame.objects[name] for name in ("self", "lock") if name in frame.objects)
    return awaited


def _holders_of_objects(sample: list[SampledThread]) -> dict[int, set[int]]:
    """Return, for each object's address, the threads that have it in a local."""
    holders: dict[int, set[int]] = {}
    for thread in sample:
        for frame in thread.raw.frames:
            for address in frame.objects.values():
                holders.setdefault(address, set()).add(thread.id)
    return holders
