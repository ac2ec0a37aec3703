"""The ranks of one attempt of one job on this node."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from hangwatch_agent.base.deadline import Overdue
from hangwatch_agent.base.masking import Masker
from hangwatch_agent.base.text import clean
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
from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.jobs.dump_plan import plan_dumps
from hangwatch_agent.tracking.jobs.early_readings import EarlyReadings
from hangwatch_agent.tracking.jobs.kill_guard import KillGuard
from hangwatch_agent.tracking.jobs.lightning import LightningShutdown
from hangwatch_agent.tracking.jobs.timing import JobTiming
from hangwatch_agent.tracking.processes.memory import MemoryTracker, OomAnswer, OomVerdict
from hangwatch_agent.tracking.ranks.rank import ExitRecord, RankTracker
from hangwatch_agent.tracking.sampling.budget import READING_BURST_S, CpuBudget

FULL_NODE_RANKS = 5
_NOT_ASKED = OomAnswer(OomVerdict.NO, "")
"""The answer for an exit that cannot have been an OOM kill."""
_OOM_DEADLINE_S = 3.0
_MAX_NAME_CHARS = 100
_NEW_PAUSE_S = 15.0
"""For how long after its last work a rank in doubt may draw on the reading budget's reserve."""
_READING_RESERVE = 0.5
"""The level of the reading budget that is kept for a new pause."""
_SAVING_FACTOR = 1.2
"""With a low budget, readings are this much further apart than it pays for, so that it refills."""
_LONGEST_GAP_S = 30.0
"""Between two readings of a rank, even with no budget left."""
_MEASURING_SHARE_PER_RANK, _MEASURING_SHARE = 0.003, 0.01
"""Of a core, for telling the memory of forked workers from their parent's."""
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
        self.was_told_to_stop = False
        """`hangwatch run` saw a request to stop before its ranks failed."""
        self.launcher_exit_code: int | None = None
        self.last_sent: int | None = None
        """The first heartbeat that told of its end."""
        self._collectors = collectors
        self.masker = Masker.for_process(facts.arguments, facts.environment)
        self._sources = SourceReader(
            collectors.readers, self.masker, send_text=collectors.settings.send_source
        )
        self.name = clean(self.masker.name(_name(role)))[:_MAX_NAME_CHARS]
        self.memory = MemoryTracker(collectors.kernel_log)
        self.launcher_stack: Stack | None = None
        self.master_names = self._find_master_names(role)
        self.kill_guard = KillGuard(self.name, lambda: self.ranks.values(), collectors)
        self.lightning: LightningShutdown | None = None
        self.early_readings = EarlyReadings(collectors.sampler, role.world_size)
        self.timing = JobTiming(self._sources, collectors)
        self.reading_budget = CpuBudget(READING_BURST_S, time.monotonic())
        self._read_at = self._paid_for_at = self._last_cost_s = 0.0

    @property
    def living(self) -> list[RankTracker]:
        return [rank for rank in self.ranks.values() if rank.death is None]

    @property
    def has_failure(self) -> bool:
        return any(rank.death and rank.death.ending.code != 0 for rank in self.ranks.values())

    @property
    def interrupted(self) -> bool:
        """It was asked to stop, so the failures of its ranks are none."""
        ranks = list(self.ranks.values())
        return self.was_told_to_stop or bool(
            self.lightning and self.lightning.was_interrupted(ranks)
        )

    @property
    def may_be_partial(self) -> bool:
        """The world size is a guess, and the ranks talk to other hosts."""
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

    def observe(
        self,
        refresh: Callable[[list[RankTracker]], Mapping[int, Connection]],
        reading_share: float,
        reading_s: float,
        now: float,
    ) -> None:
        """Read its memory, and its ranks as often as this share of a core allows.

        `refresh` brings the children and GPUs of ranks up to date, and gives the node's sockets.
        Unless memory is short, a reading of the ranks serves for `reading_s`.
        """
        living, readers = self.living, self._collectors.readers
        if not living:
            return
        readers.try_read(
            self.memory, partial(self.memory.read, living[0].pid, self._all_pids(), now)
        )
        for rank in living:
            rank.connect_probes(now)
        self.reading_budget.earn(reading_share, now)
        if now - self._read_at < reading_s and not self.memory.needs_attention:
            for rank in living:
                rank.process.take_steps(rank.probe.link.facts.steps, now)
        elif self._is_reading_due(now):
            self._read_at, started_cpu_s = now, time.thread_time() + readers.cpu_s
            self._read_ranks(refresh(living), now)
            cost_s = time.thread_time() + readers.cpu_s - started_cpu_s
            self._pay_for_reading(cost_s, reading_share, now)
        with self._collectors.errors.around(f"timing the ranks of {self.name}"):
            self.timing.observe(living, now)
        if self.memory.is_tight:
            share = min(_MEASURING_SHARE_PER_RANK, _MEASURING_SHARE / len(living))
            for rank in living:
                rank.children.measure_one(share, now)

    def follow_probes(
        self, connections: Callable[[], Mapping[int, Connection]], now: float
    ) -> bool:
        """Act on what the probes have said, and tell whether a heartbeat should go at once."""
        readers = self._collectors.readers

        def read(rank: RankTracker) -> None:
            if self.reading_budget.level > 0:
                started_cpu_s = time.thread_time() + readers.cpu_s
                rank.observe(connections())
                self.reading_budget.spend(time.thread_time() + readers.cpu_s - started_cpu_s)

        return self.early_readings.advance(self.ranks.values(), read, now)

    def take_ending(self, ending: ProcessExit) -> bool:
        """Whether it is news for the coordinator."""
        for rank in self.ranks.values():
            if rank.pid == ending.pid and rank.death is None:
                if ending.code != 0 and not self.has_failure:
                    self._look_at_launcher(ending)
                rank.death = ExitRecord(rank.process, ending, self._ask_about_memory(ending))
                rank.death = self._with_exact_stack(rank.death, rank, rank.probe.link)
                rank.probe.read_exit_file()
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
        """On the exit thread: a launcher ends the other ranks within a tenth of a second."""
        for rank in self.living:
            rank.probe.ask_for_last_record()

    def _with_exact_stack(
        self, death: ExitRecord, rank: RankTracker, link: ProbeLink | None
    ) -> ExitRecord:
        frames = link.crashed_stack() if link and death.ending.code in {None, *_CRASHES} else []
        stack = self._sources.annotate(rank.source_pid, death.process.started_at, frames)
        return death._replace(exact_stack=stack or None)

    def _is_reading_due(self, now: float) -> bool:
        if self._read_at < self.kill_guard.requested_at or now >= self._paid_for_at:
            return True
        is_new_pause = any(
            rank.schedule.in_doubt(now) and rank.schedule.calm_s(now) < _NEW_PAUSE_S
            for rank in self.living
        )
        return self.reading_budget.level > (0.0 if is_new_pause else _READING_RESERVE)

    def _pay_for_reading(self, cost_s: float, share: float, now: float) -> None:
        self.reading_budget.spend(cost_s)
        # While there are savings, one dear reading, such as a pause's first, makes no long gap.
        usual_s = min(cost_s, self._last_cost_s) if self.reading_budget.level > 0 else cost_s
        self._paid_for_at = now + min(_SAVING_FACTOR * usual_s / share, _LONGEST_GAP_S)
        self._last_cost_s = cost_s

    def _read_ranks(self, connections: Mapping[int, Connection], now: float) -> None:
        living = self.living
        for rank in living:
            if not self.early_readings.stand_in_for_round(rank, now):
                with self._collectors.errors.around(f"reading a rank of {self.name}"):
                    rank.children.may_skip = not self.memory.needs_attention
                    rank.observe(connections)
                    if rank.needs_detail:
                        rank.children.catch_up()
            rank.baseline.is_brief = (
                len(living) >= FULL_NODE_RANKS and rank.probe.progress.changed_at > 0
            )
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
        """Its stack shows whether it is reacting to this rank, or was itself told to stop."""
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


def _name(role: RankRole) -> str:
    named = (
        role.launcher
        if info(role.entry).is_multiprocessing_child and is_candidate(role.launcher)
        else role.entry
    )
    return os.path.basename(info(named).program) or named.stat.name
