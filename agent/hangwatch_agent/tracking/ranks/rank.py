"""One rank, from its discovery to its exit."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

from hangwatch_agent.discovery.identity import boot_id, digest
from hangwatch_agent.discovery.model import RankRole
from hangwatch_agent.linux import procfs
from hangwatch_agent.linux.exits import ProcessExit
from hangwatch_agent.linux.readings import ProcessReading
from hangwatch_agent.linux.sockets import Connection
from hangwatch_agent.stacks.source import SourceReader, Stack
from hangwatch_agent.tracking import schedule
from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.processes.memory import OomAnswer
from hangwatch_agent.tracking.processes.process import ProcessTracker
from hangwatch_agent.tracking.ranks.baseline import StackBaseline
from hangwatch_agent.tracking.ranks.children import Children
from hangwatch_agent.tracking.ranks.confirmation import Confirmation
from hangwatch_agent.tracking.ranks.failure import Failure
from hangwatch_agent.tracking.ranks.gpus import RankGpus
from hangwatch_agent.tracking.ranks.probe import RankProbe
from hangwatch_agent.tracking.ranks.timing import RankTiming
from hangwatch_agent.tracking.schedule import State
from hangwatch_proto import pacing

_COLLECTIVE_THREAD = "pt_gloo_runloop"
_PROBE_THREAD = "hangwatch_probe"
_BACKGROUND_THREADS = ("pt_tcpstore", "pt_nccl", "NCCL ")
"""How their names begin. NCCL names its own only under NCCL_SET_THREAD_NAME."""
_GROWING_BYTES = 4 << 20
"""A process that gains this much between two readings is growing."""
_FROZEN_S = 0.8
"""How long a rank must be seen unmoved before its probe is asked: one round, with slack."""
_SAME_MOMENT_S = 0.1
"""A change that is dated this close to a dump was found by that dump."""


class ExitRecord(NamedTuple):
    """A process that has ended, how it ended, and whether that was for memory."""

    process: ProcessTracker
    ending: ProcessExit
    oom: OomAnswer
    exact_stack: Stack | None = None
    """What it wrote itself as a signal killed it."""


class RankTracker:
    """Follows one rank: its process, its descendants, its GPUs and its probe.

    They are read together, so no part of a rank looks still only because it was left unread.
    """

    def __init__(
        self,
        role: RankRole,
        sources: SourceReader,
        collectors: Collectors,
        siblings: Callable[[], Collection[int]],
        on_signal: Callable[[], None],
        now: float,
    ) -> None:
        self.role, self.pid = role, role.entry.pid
        self.uid = digest(boot_id(), self.pid, role.entry.stat.start_ticks)
        self.process = ProcessTracker(self.pid, role.entry.stat, sources, now)
        self.children = Children(self.process, sources, collectors)
        self.gpus = RankGpus(role, collectors)
        self.probe = RankProbe(self.process, sources, collectors, lambda: self.source_pid, now)
        self.progress = self.probe.progress
        self.confirmation = Confirmation(self.process, self.probe, collectors.sampler)
        self.state, self.state_s = State.STARTING, 0.0
        """Its row of the schedule, and for how long it has shown no work or made no call."""
        self.baseline = StackBaseline()
        self.timing = RankTiming()
        self.death: ExitRecord | None = None
        self.child_deaths: deque[ExitRecord] = deque(maxlen=8)
        self.native_stack: Stack | None = None
        self.is_paused_by_us = False
        """A native dump holds it, and what /proc shows meanwhile is not its own doing."""
        self.collective_at = 0.0
        self.growing_pids: set[int] = set()
        self._collectors, self._siblings = collectors, siblings
        self._followed: list[int] = [self.pid]
        self._thread_count = 0
        self._has_looked_for_probe = False
        self._counted_sample_at, self._dumps_in_pause, self._untrained_at = 0.0, 0, now
        has_pidfd = collectors.exits.watch(
            self.pid, role.entry.stat.start_ticks, siblings, on_signal
        )
        self.process.needs_exit_poll = not has_pidfd

    @property
    def processes(self) -> list[ProcessTracker]:
        return [self.process, *self.children]

    @property
    def has_begun_training(self) -> bool:
        """Whether it has ever made a call, used its GPU or counted a step, so is worth sampling."""
        counted_at = self.process.counters.changed_at or self.progress.counted_at
        return bool(self.collective_at or self.gpus.active_at or counted_at)

    @property
    def needs_detail(self) -> bool:
        """Whether all its threads and children are worth reading and sending."""
        return not self.progress.works or self.progress.counts_stand

    @property
    def source_pid(self) -> int:
        """A process through whose root its source can be read: once it is dead, its launcher."""
        return self.role.launcher.pid if self.death else self.pid

    @property
    def no_progress_since(self) -> float:
        """Since when it has shown no work, no new stack and no turn of a `for` loop."""
        return max(
            self.progress.worked_at, self.process.main.place_since, self.process.counters.looped_at
        )

    @property
    def frozen_since(self) -> float:
        """Since when it has shown no work, and the same stack and integer locals."""
        return max(self.process.main.frozen_since, self.progress.worked_at)

    @property
    def observed_at(self) -> float:
        """The last moment at which all that we want to know of it was current.

        While a dump that its pause calls for waits for the CPU budget, this waits too.
        """
        process, main = self.process, self.process.main
        awaited_since = self._collectors.sampler.awaited_since(process)
        is_behind = main.stack is not None and main.ran_since_sample and not process.stack_error
        if awaited_since is None or self.progress.works or not is_behind:
            return process.observed_at
        return min(process.observed_at, max(awaited_since, main.confirmed_at))

    def is_in_new_pause(self, now: float) -> bool:
        """Tell whether it is in an unusual pause, and too few dumps have shown where it stands."""
        is_new = self._dumps_in_pause < schedule.URGENT_DUMPS and not self.role.serves
        return is_new and self.progress.is_in_unusual_pause(now)

    def update_state(self, now: float) -> None:
        """Work out which row of the schedule applies to it."""
        progress = self.progress
        # A probe tells of the next standstill at once, so the last one is no reason to look closer.
        if not (progress.counted_at or (progress.works and self.has_begun_training)):
            self._untrained_at = now
        self.state, self.state_s = self._state(now), progress.idle_s(now)
        if self.state is State.MAKES_NO_CALLS:
            self.state_s = self._without_calls_s()

    def observe(self, connections: Mapping[int, Connection], children_s: float = 0.0) -> None:
        """Read it. While it works, its children are read only if `children_s` has passed."""
        self._count_new_sample()
        readers, read = self._collectors.readers, partial(self._read, children_s)
        if any(process.needs_exit_poll for process in self.processes):
            readers.try_read(("exits", self.pid), self._poll_exits)
        # What a probe reads for a dump cannot be told from the job's I/O until it is done.
        is_disturbed = self.is_paused_by_us or self._collectors.sampler.is_asking(self.process)
        if is_disturbed or not (readings := readers.try_read(self, read)):
            return
        self.growing_pids, last_at = set(), self.process.observed_at
        self.take_steps()
        for process, reading in readings:
            if reading.anonymous_bytes > process.anonymous_bytes + _GROWING_BYTES:
                self.growing_pids.add(process.pid)
            stopped_s = process.observe(reading, connections)
            if stopped_s and process is self.process:
                self.progress.discount(stopped_s, reading.at)
        self._judge_work(last_at, self.process.observed_at)
        self._ask_probe_if_frozen(self.process.observed_at)
        if self.needs_detail:
            self.children.catch_up()

    def confirm(self, read: Callable[[], None], now: float) -> bool:
        """Advance the confirmation of a standstill, and tell whether that has just ended."""
        confirmation = self.confirmation
        if confirmation.is_under_way and not self._collectors.sampler.is_awaited(self.process):
            self.probe.ask_for_exception(now, self.frozen_since)
        return confirmation.advance(now, read)

    def take_steps(self) -> None:
        self.process.take_steps(self.probe.link.facts.steps)

    def discount(self, gap_s: float, until: float) -> None:
        """Take a suspension of the agent out of how long it has stood still."""
        self.progress.discount(gap_s, until)
        for process in self.processes:
            process.discount(gap_s, until)

    def failure(self) -> Failure | None:
        return self.probe.failure(self.frozen_since)

    def connect_probes(self, now: float) -> None:
        self.probe.connect(now)
        if self.probe.link.is_connected:
            self.children.connect_probes(now)

    def _state(self, now: float) -> State:
        progress, main, counters = self.progress, self.process.main, self.process.counters
        if self.role.serves:
            return State.SERVING
        if progress.is_in_unusual_pause(now):
            if main.stack is not None and not main.ran_since_sample:
                return State.ASLEEP
            if 0 < progress.quiet_s < progress.longest_usual_idle_s + schedule.PAUSED_FOR_S:
                return State.PAUSED
            moved_at = counters.changed_at and max(counters.changed_at, main.place_since)
            has_moved = main.sampled_at - moved_at < _SAME_MOMENT_S
            steps_stand = counters.told_still_s >= pacing.COUNTED_STILL_S
            return State.LOOPING if has_moved and not steps_stand else State.HUNG
        if progress.works and self._without_calls_s() > schedule.NO_CALLS_AFTER_S:
            return State.MAKES_NO_CALLS
        trained_s = now - self._untrained_at
        if progress.counts_advance(now) and trained_s >= schedule.STEADY_AFTER_S:
            return State.STEADY
        if not progress.counted_at and trained_s >= schedule.UNCOUNTED_STEADY_AFTER_S:
            return State.STEADY_UNCOUNTED
        is_learning = progress.works and self.baseline.wants_samples and self.has_begun_training
        return State.LEARNING if is_learning else State.STARTING

    def _without_calls_s(self) -> float:
        """Return for how long it had made no call at its last reading. 0 if that does not show."""
        progress, read_at = self.progress, self.process.observed_at
        if progress.counts_stand:
            return read_at - progress.counted_at
        if not self.collective_at or progress.counts_advance(read_at) or self.gpus.active_at:
            return 0.0
        return read_at - self.collective_at if self.process.counters.changed_at else 0.0

    def _poll_exits(self) -> None:
        for process in self.processes:
            siblings = self._siblings if process is self.process else tuple
            if process.needs_exit_poll:
                start_ticks = process.stat.start_ticks
                has_exited = self._collectors.exits.poll(process.pid, start_ticks, siblings)
                process.needs_exit_poll = not has_exited

    def _read(self, children_s: float) -> list[tuple[ProcessTracker, ProcessReading]]:
        detailed = self.needs_detail
        reading = self.process.read(detailed=detailed, followed=self._followed)
        readings = [(self.process, reading)]
        has_probe = self.probe.link.has_answered.is_set()  # By then its thread has its name.
        if reading.stat.threads != self._thread_count or has_probe > self._has_looked_for_probe:
            names, self._has_looked_for_probe = procfs.thread_names(self.pid), has_probe
            probes = (tid for tid, name in names.items() if name == _PROBE_THREAD)
            self.process.probe_thread = next(probes, 0)
            backend = [tid for tid, name in names.items() if name == _COLLECTIVE_THREAD]
            background = frozenset(
                tid for tid, name in names.items() if name.startswith(_BACKGROUND_THREADS)
            ) - {self.pid}
            # A new thread takes its name only once it runs, so look until two looks agree.
            settled = (self._followed[1:], self.process.background_threads) == (backend, background)
            self.process.background_threads = background
            self._followed = [self.pid, *backend]
            self._thread_count = reading.stat.threads if settled else 0
        return readings + self.children.read(children_s, detailed=detailed)

    def _judge_work(self, last_at: float, now: float) -> None:
        process, main = self.process, self.process.main
        backend = (process.threads.get(tid) for tid in self._followed[1:])
        ran = main.ran_at == now
        collected = any(thread and thread.turned_at == now for thread in backend)
        if collected:
            self.collective_at = now
        progress = self.progress
        if max(progress.counted_at, process.counters.changed_at) > last_at:
            self.gpus.confirm_healthy()
        has_progressed = (
            (progress.counts_advance(now) and progress.counted_at > last_at)
            or self.gpus.active_at > last_at
            or main.io_at == now
            or (collected and ran)
        )
        computes = main.busy_at == now and not (self.gpus.hides_work or self.role.serves)
        works = has_progressed or computes
        progress.take_reading(now, works=works, is_quiet=not ran or self.gpus.is_stuck)
        if works:
            self._dumps_in_pause = 0
            main.forget_places()
            # A thread that merely uses a core may be spinning in the place where it hangs.
            self.baseline.confirm_healthy(now if has_progressed else main.frozen_since)

    def _ask_probe_if_frozen(self, now: float) -> None:
        main = self.process.main
        is_frozen = main.confirmed_at - main.frozen_since >= _FROZEN_S or self.process.denied
        if is_frozen and self.progress.is_in_unusual_pause(now):
            self.probe.ask_for_exception(now, self.frozen_since)

    def _count_new_sample(self) -> None:
        main = self.process.main
        if main.stack is None or main.sampled_at == self._counted_sample_at:
            return
        self._counted_sample_at = main.sampled_at
        self._dumps_in_pause += not self.progress.works
        self.baseline.confirm_healthy(self.process.counters.changed_at)
        if self.has_begun_training:
            self.baseline.add_sample(main.stack, main.sampled_at)
