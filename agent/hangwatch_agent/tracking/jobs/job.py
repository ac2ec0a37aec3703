"""The ranks of one attempt of one job on this node."""

import os
import signal
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from hangwatch_agent.base.deadline import Overdue
from hangwatch_agent.base.masking import Masker
from hangwatch_agent.discovery import identity, variables
from hangwatch_agent.discovery.model import (
    ProcessEntry,
    RankRole,
    RankSource,
    info,
    is_candidate,
    number,
)
from hangwatch_agent.linux.exits import ProcessExit
from hangwatch_agent.linux.sockets import Connection
from hangwatch_agent.probe.client import ProbeLink
from hangwatch_agent.stacks import pyspy
from hangwatch_agent.stacks.source import SourceReader, Stack
from hangwatch_agent.tracking import schedule
from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.jobs.dump_plan import plan_dumps
from hangwatch_agent.tracking.jobs.kill_guard import KillGuard
from hangwatch_agent.tracking.jobs.lightning import LightningShutdown
from hangwatch_agent.tracking.jobs.network import JobNetwork
from hangwatch_agent.tracking.jobs.series_plan import JobSeries
from hangwatch_agent.tracking.jobs.timing import JobTiming
from hangwatch_agent.tracking.processes.memory import MemoryTracker, OomAnswer, OomVerdict
from hangwatch_agent.tracking.ranks.rank import ExitRecord, RankTracker
from hangwatch_agent.tracking.schedule import SCHEDULE, Every, Priority, Row, State
from hangwatch_proto import limits, pacing
from hangwatch_proto.environment import JOB_NAME_VARIABLE
from hangwatch_proto.formats.values import clean

_NOT_ASKED = OomAnswer(OomVerdict.NO, "")
"""The answer for an exit that cannot have been an OOM kill."""
_OOM_DEADLINE_S = 3.0
_CRASHES = {
    -signal.SIGKILL,
    -signal.SIGBUS,
    -signal.SIGSEGV,
    -signal.SIGABRT,
    -signal.SIGILL,
    -signal.SIGFPE,
}
"""The exit codes of a rank's child that are worth reporting."""


class JobKey(NamedTuple):
    """What the ranks of one attempt of one job have in common on a node."""

    launcher: ProcessEntry
    identity: str
    world_size: int
    attempt: int

    @classmethod
    def of(cls, role: RankRole) -> "JobKey":
        facts = info(role.environment_from)
        job = identity.identity(facts.uid, facts.environment)
        return cls(role.launcher, job, role.world_size, variables.attempt(facts.environment))


class LocalJob:
    """The ranks of one attempt of one job on this node, and the memory limit above them."""

    def __init__(self, role: RankRole, collectors: Collectors, serial: int) -> None:
        facts = info(role.environment_from)
        self.key, self.id = JobKey.of(role), f"{os.getpid()}-{serial}"
        self.ranks: dict[int, RankTracker] = {}
        self.told_to_stop_at = 0.0
        """When `hangwatch run` saw a request to stop, if its ranks have failed or ended since."""
        self.hangup_at = 0.0
        """When `hangwatch run` last received SIGHUP."""
        self.launcher_exit_code: int | None = None
        self.launcher_id = _launcher_id(role.launcher)
        self.verdict = ""
        """The coordinator's words on its failure."""
        self.is_hopeless = False
        """It has failed, unasked, in a way that no retry will help."""
        self.last_sent: int | None = None
        """The first heartbeat that told of its end."""
        self._collectors = collectors
        self.masker = Masker.for_process(facts.arguments, facts.environment)
        self._sources = SourceReader(
            collectors.readers, self.masker, send_text=collectors.settings.send_source
        )
        name = collectors.settings.job_name or facts.environment.get(JOB_NAME_VARIABLE)
        self.name = clean(self.masker.name(name or _script(role)))[: limits.JOB_NAME_CHARS]
        self.memory = MemoryTracker(collectors.kernel_log)
        self.network = JobNetwork(collectors.readers)
        self.launcher_stack: Stack | None = None
        self.master_names = self._find_master_names(role)
        self.kill_guard = KillGuard(self.name, lambda: self.ranks.values(), collectors)
        self.lightning: LightningShutdown | None = None
        self.timing = JobTiming(self._sources)
        self.series = JobSeries(collectors, self.timing.take)
        self._read_at = self._usual_cost_s = self._last_cost_s = 0.0
        self._has_untold_news = False

    @property
    def living(self) -> list[RankTracker]:
        return [rank for rank in self.ranks.values() if rank.death is None]

    @property
    def has_failure(self) -> bool:
        return any(rank.death and rank.death.ending.code != 0 for rank in self.ranks.values())

    @property
    def interrupted(self) -> bool:
        """Whether it was asked to stop, so that the failures of its ranks do not count."""
        ranks = list(self.ranks.values())
        return self.told_to_stop_at > 0 or bool(
            self.lightning and self.lightning.was_interrupted(ranks)
        )

    @property
    def may_be_partial(self) -> bool:
        """Whether the world size is a guess, and the ranks talk to other hosts."""
        return all(
            rank.role.source < RankSource.VARIABLES and rank.process.has_remote_peers
            for rank in self.ranks.values()
        )

    def has_room_for(self, role: RankRole) -> bool:
        return (
            role.rank not in self.ranks
            and bool(self.living or not self.ranks)
            and not self.has_failure
        )

    def add(self, role: RankRole, now: float) -> RankTracker:
        rank = RankTracker(
            role, self._sources, self._collectors, self._rank_pids, self._ask_for_last_records, now
        )
        self.ranks = {**self.ranks, role.rank: rank}  # A new dict: the exit thread reads it.
        if role.launcher_is_a_rank and role.launcher is role.entry:
            self.lightning = LightningShutdown(rank, self._collectors)
        return rank

    def withdraw(self, rank: RankTracker) -> None:
        self.ranks = {number: other for number, other in self.ranks.items() if other is not rank}
        self._forget_dumps(rank)

    def interval_s(self, column: Callable[[Row], Every]) -> float:
        """Return the shortest interval that any of its ranks has in this column of the schedule."""
        states = [
            (State.STARTING, 0.0) if r.death else (r.state, r.state_s) for r in self.ranks.values()
        ]
        if self.memory.needs_attention:
            states.append((State.SHORT_OF_MEMORY, 0.0))
        if self.kill_guard.requested_at:
            states.append((State.ASKED_FOR, 0.0))
        return min(column(SCHEDULE[state]).after(lasted_s) for state, lasted_s in states)

    def is_reading_due(self, now: float) -> bool:
        """Tell whether the schedule has its ranks read in the round that begins now."""
        interval_s = self.interval_s(lambda row: row.reading)
        is_each_round = interval_s <= self.interval_s(lambda row: row.round)
        return is_each_round or now - self._read_at >= interval_s - schedule.SLACK_S

    def observe(
        self,
        refresh: Callable[[list[RankTracker]], Mapping[int, Connection]],
        now: float,
        *,
        has_tree_changed: bool,
    ) -> None:
        """Do the job's part of a round: read its memory, and whatever else is due.

        `refresh` brings the children and GPUs of ranks up to date, and gives the node's sockets.
        If any process has come or gone, that is due at once, so that no exit goes unseen.
        """
        living, readers = self.living, self._collectors.readers
        read_memory = partial(self.memory.read, living[0].pid, self._all_pids(), now)
        readers.try_read(self.memory, read_memory)
        for rank in living:
            rank.connect_probes(now)
            rank.take_steps()
        if (has_tree_changed or self.is_reading_due(now)) and self._can_afford_reading(now):
            self._read_at, started_cpu_s = now, time.thread_time() + readers.cpu_s
            self._read_ranks(refresh(living), now)
            cost_s = time.thread_time() + readers.cpu_s - started_cpu_s
            # One expensive reading, such as the first of a pause, makes no long gap.
            self._usual_cost_s, self._last_cost_s = min(cost_s, self._last_cost_s), cost_s
        with self._collectors.errors.around(f"timing the ranks of {self.name}"):
            self.series.observe(living, now)
            self.timing.observe(living, now)
        if self.memory.is_tight:
            for rank in living:
                rank.children.measure_one(len(living), now)

    def follow_probes(
        self, connections: Callable[[], Mapping[int, Connection]], now: float
    ) -> bool:
        """Act on what the probes have said, and tell whether a heartbeat should go at once.

        Confirmations that overlap share one heartbeat. In a large job so do the records, and a
        rank that waits in a call is no news, since thousands would tell the same.
        """

        def read(rank: RankTracker) -> None:
            if self._collectors.budget.allows(Priority.URGENT):
                rank.observe(connections())

        is_large, has_answer = self.key.world_size > pacing.PROMPTED_WORLD_SIZE, False
        for rank in self.ranks.values():
            if rank.probe.update(now):
                has_answer = True
                if rank.probe.record:
                    rank.confirmation.begin(now)
            if rank.death is None:
                is_confirmed, counts = rank.confirm(partial(read, rank), now), rank.progress.counts
                is_expected = is_large and counts is not None and counts.finished < counts.issued
                self._has_untold_news |= is_confirmed and not is_expected
                rank.update_state(now)
        self._has_untold_news |= has_answer and is_large
        if self._has_untold_news and not any(r.confirmation.is_under_way for r in self.living):
            self._has_untold_news = False
            return True
        return has_answer and not is_large

    def take_ending(self, ending: ProcessExit) -> bool:
        """Take in the end of a process, and tell whether it is news for the coordinator."""
        for rank in self.ranks.values():
            if rank.pid == ending.pid and rank.death is None:
                if ending.code != 0 and not self.has_failure:
                    self._look_at_launcher(ending)
                rank.death = ExitRecord(rank.process, ending, self._ask_about_memory(ending))
                rank.death = self._with_exact_stack(rank.death, rank, rank.probe.link)
                rank.probe.read_exit_file()
                rank.take_steps()
                self._forget_dumps(rank)
                return True
            if child := rank.children.trackers.get(ending.pid):
                oom = self._ask_about_memory(ending)
                if ending.code in _CRASHES or oom.is_oom:
                    death, link = (
                        ExitRecord(child, ending, oom),
                        rank.children.probes.get(child.pid),
                    )
                    rank.child_deaths.append(self._with_exact_stack(death, rank, link))
                    return True
        return False

    def _ask_for_last_records(self) -> None:
        """Ask on the exit thread, since a launcher ends the other ranks within 0.1 s."""
        for rank in self.living:
            rank.probe.ask_for_last_record()

    def _with_exact_stack(
        self, death: ExitRecord, rank: RankTracker, link: ProbeLink | None
    ) -> ExitRecord:
        frames = link.crashed_stack() if link and death.ending.code in {None, *_CRASHES} else []
        stack = self._sources.annotate(rank.source_pid, death.process.started_at, frames)
        return death._replace(exact_stack=stack or None)

    def _can_afford_reading(self, now: float) -> bool:
        """Tell whether to read now. Expensive readings are spaced out, except in a new pause."""
        is_new_pause = any(
            rank.progress.is_in_unusual_pause(now)
            and rank.progress.idle_s(now) < schedule.NEW_PAUSE_S
            for rank in self.living
        )
        budget, gap_s = self._collectors.budget, now - self._read_at
        if self._read_at < self.kill_guard.requested_at:
            return True
        return budget.allows_again(self._usual_cost_s, gap_s, is_urgent=is_new_pause)

    def _read_ranks(self, connections: Mapping[int, Connection], now: float) -> None:
        living, children_s = self.living, self.interval_s(lambda row: row.children)
        is_full_node = len(living) >= schedule.FULL_NODE_RANKS
        for rank in living:
            if not rank.confirmation.stands_in_for_round(now):
                with self._collectors.errors.around(f"reading a rank of {self.name}"):
                    rank.observe(connections, children_s)
            rank.baseline.is_brief = is_full_node and rank.progress.counted_at > 0
            rank.update_state(now)
        self.network.observe(living, now)
        plan_dumps(living, self._collectors.sampler, now, memory_climbs=self.memory.climbs_fast)

    def _forget_dumps(self, rank: RankTracker) -> None:
        for process in rank.processes:
            self._collectors.sampler.forget(process)

    def _rank_pids(self) -> list[int]:
        return [rank.pid for rank in self.living]

    def _all_pids(self) -> set[int]:
        return {p.pid for rank in self.ranks.values() for p in rank.processes}

    def _find_master_names(self, role: RankRole) -> list[str]:
        facts = info(role.environment_from)
        if role.source < RankSource.VARIABLES:
            return [
                identity.digest(
                    identity.boot_id(), role.launcher.pid, role.launcher.stat.start_ticks
                )
            ]
        local_size = number(facts.environment, "LOCAL_WORLD_SIZE") or 0
        return identity.master_names(
            facts.environment,
            facts.network,
            spans_nodes=local_size < role.world_size,
            readers=self._collectors.readers,
        )

    def _ask_about_memory(self, ending: ProcessExit) -> OomAnswer:
        if ending.code not in (None, -signal.SIGKILL) or self.kill_guard.has_killed:
            return _NOT_ASKED
        try:
            explain = partial(self.memory.explain, ending.pid, self._all_pids(), ending.at)
            return self._collectors.readers.read(("oom", self.id), explain, _OOM_DEADLINE_S)
        except OSError as error:
            return OomAnswer(OomVerdict.UNREADABLE, clean(f"cannot read OOM counters: {error}"))

    def _look_at_launcher(self, ending: ProcessExit) -> None:
        """Take the launcher's stack, which shows whether it reacts to a rank or to a signal."""
        launcher = self.key.launcher
        if self.lightning and self.lightning.is_watching:
            self.lightning.note_first_failure(ending, len(self.living))
        elif info(launcher).is_launcher:
            try:
                threads = self._collectors.readers.read(launcher, partial(pyspy.dump, launcher.pid))
            except (Overdue, pyspy.StackError):
                return
            for thread in threads[-1:]:
                self.launcher_stack = self._sources.annotate(
                    launcher.pid, launcher.stat.started_at, thread.frames, libraries=True
                )


def _launcher_id(launcher: ProcessEntry) -> str:
    """Return a name for a launcher's process. A shell has none: its jobs need not be attempts."""
    is_launcher = info(launcher).is_launcher
    process = identity.boot_id(), launcher.pid, launcher.stat.start_ticks
    return identity.digest(socket.gethostname(), *process) if is_launcher else ""


def _script(role: RankRole) -> str:
    named = (
        role.launcher
        if info(role.entry).is_multiprocessing_child and is_candidate(role.launcher)
        else role.entry
    )
    return os.path.basename(info(named).program) or named.stat.name
