"""The descendants of one rank: DataLoader workers, pools, compilers and the like."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial

from hangwatch_agent.discovery.model import ProcessEntry, info
from hangwatch_agent.linux import procfs
from hangwatch_agent.linux.readings import ProcessReading
from hangwatch_agent.probe.client import ProbeLink
from hangwatch_agent.stacks.source import SourceReader
from hangwatch_agent.tracking.budget import spacing_s
from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.processes.process import ProcessTracker
from hangwatch_agent.tracking.schedule import SLACK_S
from hangwatch_proto import limits


class Children:
    """Keeps a tracker for each descendant of a rank."""

    def __init__(self, rank: ProcessTracker, sources: SourceReader, collectors: Collectors) -> None:
        self.trackers: dict[int, ProcessTracker] = {}
        self.probes: dict[int, ProbeLink] = {}
        self._entries: dict[int, ProcessEntry] = {}
        self._rank, self._sources, self._collectors = rank, sources, collectors
        self._measure_at = 0.0
        self._unmeasured: list[int] = []
        self._read_at = 0.0
        self._are_linked = False

    def __iter__(self) -> Iterator[ProcessTracker]:
        return iter(self.trackers.values())

    def update(self, entries: list[ProcessEntry], now: float) -> None:
        current = {entry.pid: entry for entry in entries[: limits.CHILDREN_PER_RANK]}
        # One that has just left stays for a reading, until its exit has been looked into.
        for pid in self.trackers.keys() - current.keys() - self._entries.keys():
            self._collectors.sampler.forget(self.trackers.pop(pid))
        self._are_linked &= current == self._entries
        self._entries = current
        for pid, entry in current.items():
            known = self.trackers.get(pid)
            if known is None or known.stat.start_ticks != entry.stat.start_ticks:
                self.trackers[pid] = self._track(entry, now)
                self._read_at = 0.0

    def connect_probes(self, now: float) -> None:
        """Connect to the children's probes, for the stack that a child leaves if it crashes."""
        if self._are_linked:
            return
        self.probes = {pid: link for pid, link in self.probes.items() if pid in self.trackers}
        for child in self.python():
            link = self._collectors.probes.link(child.pid, child.stat.start_ticks)
            self.probes[child.pid] = link
            if not link.has_exit_file:
                self._collectors.connect_probe(link, now)
        with_file = sum(link.has_exit_file for link in self.probes.values())
        self._are_linked = with_file == len(self.trackers)

    def read(
        self, interval_s: float, *, detailed: bool
    ) -> list[tuple[ProcessTracker, ProcessReading]]:
        """Read them in detail, or else if their interval is over. This runs on a reader thread."""
        now, readings = time.monotonic(), []
        if detailed or now - self._read_at >= interval_s - SLACK_S:
            self._read_at = now
            for child in list(self):
                with contextlib.suppress(OSError):  # It has just exited.
                    readings.append((child, child.read(detailed=detailed)))
        return readings

    def catch_up(self) -> None:
        """Read them if the rank's last reading left them out, so that a pause is dated from now."""
        if self._read_at < self._rank.observed_at:
            read = partial(self.read, 0.0, detailed=False)
            for child, reading in self._collectors.readers.try_read(self, read) or ():
                child.observe(reading, {})

    def living(self) -> list[ProcessTracker]:
        return [c for c in self if c.pid in self._entries and not c.stat.is_dying]

    def python(self) -> list[ProcessTracker]:
        return [child for child in self.living() if info(self._entries[child.pid]).is_python]

    def measure_one(self, ranks: int, now: float) -> None:
        """Read how much of one fork's memory is its own, in turn with so many ranks.

        Copy-on-write does not change a worker's RSS. Only a walk of its pages shows it, at 25 ms
        for each GiB.
        """
        if now < self._measure_at:
            return
        self._unmeasured = self._unmeasured or [c.pid for c in self if c.stat.is_fork]
        child = self.trackers.get(self._unmeasured.pop()) if self._unmeasured else None
        if child is None:
            return
        started, path = time.monotonic(), f"/proc/{child.pid}/smaps_rollup"
        sizes = self._collectors.readers.try_read(("smaps", child.pid), partial(procfs.table, path))
        if sizes and {"Anonymous", "Private_Dirty"} <= sizes.keys():
            child.inherited_bytes = max(0, (sizes["Anonymous"] - sizes["Private_Dirty"]) << 10)
        self._measure_at = now + ranks * spacing_s(time.monotonic() - started)

    def _track(self, entry: ProcessEntry, now: float) -> ProcessTracker:
        child, collectors = (
            ProcessTracker(entry.pid, entry.stat, self._sources, now),
            self._collectors,
        )
        child.needs_exit_poll = not collectors.exits.watch(entry.pid, entry.stat.start_ticks, tuple)
        if entry.stat.is_fork:
            reading = partial(procfs.memory, entry.pid)
            _, anonymous = collectors.readers.try_read(("statm", entry.pid), reading) or (0, 0)
            child.inherited_bytes = min(anonymous, self._rank.anonymous_bytes)
        return child
