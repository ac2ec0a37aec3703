"""One rank, from its discovery to its exit."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from hangwatch_agent import procfs
from hangwatch_agent.children import Children
from hangwatch_agent.discovery.identity import boot_id, digest
from hangwatch_agent.discovery.roles import Role
from hangwatch_agent.exits import Ending, describe_ending, zombie_code
from hangwatch_agent.gpu.rank_gpus import RankGpus
from hangwatch_agent.habits import Habits
from hangwatch_agent.memory import OomAnswer
from hangwatch_agent.pace import Pace, detour_interval_s
from hangwatch_agent.process import ProcessWatch
from hangwatch_agent.pyspy import clean
from hangwatch_agent.readings import ProcessReading
from hangwatch_agent.sockets import Connection
from hangwatch_agent.source import Sources, Stack
from hangwatch_agent.stack_table import StackTable
from hangwatch_agent.tools import Tools
from hangwatch_proto import watch_pb2 as pb

_COLLECTIVE_THREAD = "pt_gloo_runloop"
_ASLEEP_REFRESH_S = 10.0
_GROWING_BYTES = 4 << 20
_EARLY_S = 0.2
"""Rounds are not evenly spaced; without this slack a dump would often slip a whole round."""


class Death(NamedTuple):
    process: ProcessWatch
    ending: Ending
    oom: OomAnswer


class RankWatch:
    def __init__(
        self,
        role: Role,
        sources: Sources,
        tools: Tools,
        siblings: Callable[[], Collection[int]],
        now: float,
    ) -> None:
        self.role, self.pid = role, role.entry.pid
        self.uid = digest(boot_id(), self.pid, role.entry.stat.start_ticks)
        self.process = ProcessWatch(self.pid, role.entry.stat, sources, now)
        self.children = Children(self.process, sources, tools)
        self.gpus = RankGpus(role, tools)
        self.pace = Pace(now)
        self.death: Death | None = None
        self.child_deaths: deque[Death] = deque(maxlen=8)
        self.native_stack: Stack | None = None
        self._sources, self._tools, self._siblings = sources, tools, siblings
        self._habits = Habits()
        self._collective_at = self._asked_at = 0.0
        self._followed: list[int] = [self.pid]
        self._thread_count = 0
        self._grew: set[int] = set()
        self._failure: tuple[float, Stack] | None = None
        self._has_pidfd = tools.exits.watch(self.pid, role.entry.stat.start_ticks, siblings)

    def observe(self, connections: Mapping[int, Connection]) -> None:
        try:
            readings = self._tools.readers.read(self, self._read)
        except OSError as error:
            if not self._has_pidfd and isinstance(error, FileNotFoundError | ProcessLookupError):
                self._report_own_exit()
            return
        self._grew = set()
        for process, reading in readings:
            if reading.anonymous_bytes > process.anonymous_bytes + _GROWING_BYTES:
                self._grew.add(process.pid)
            process.observe(reading, connections)
        if not self._has_pidfd and self.process.stat.state in "ZX":
            self._report_own_exit()
        self._judge_liveliness(self.process.observed_at)

    def sample_as_needed(self, now: float, *, memory_climbs: bool) -> None:
        process, main = self.process, self.process.main
        moving = main.sampled_at - max(process.counters.changed_at, main.place_since) < 0.1
        interval_s = self.pace.interval_s(now, moving=moving and process.counters.changed_at > 0)
        if interval_s is not None and main.stack is not None and not main.ran_since_sample:
            interval_s = _ASLEEP_REFRESH_S
        if self.pace.is_lively and process.counters.changed_at and not self.gpus.active_at:
            interval_s = detour_interval_s(now, self._collective_at)
        learning = self._is_training and self._habits.wants_samples and self.pace.is_lively
        if not process.attempted_at or process.should_retry or learning:
            interval_s = 1.0
        if memory_climbs and self.pid in self._grew:
            interval_s = 1.0
        if process.stack_error:
            interval_s = _ASLEEP_REFRESH_S
        if interval_s is not None and now - process.attempted_at >= interval_s - _EARLY_S:
            self.sample()
        calm_s = self.pace.calm_s(now)
        for child in self.children.python():
            age_s = now - child.attempted_at
            stale = child.main.ran_since_sample or child.should_retry
            paused = self.pace.in_doubt(now) and calm_s > 2 and age_s > min(max(3, calm_s / 4), 60)
            if (paused and stale) or (memory_climbs and child.pid in self._grew and age_s > 2):
                self._tools.sampler.request(child)
        frozen = main.confirmed_at - main.frozen_since >= 0.8 or process.denied
        if (
            self.pace.in_doubt(now)
            and frozen
            and self._asked_at < max(main.frozen_since, self.pace.lively_at)
        ):
            self._asked_at = now
            self._tools.ask_probe(self.pid, stuck=True)

    def sample(self) -> None:
        self._tools.sampler.request(self.process, self._note_habit)

    @property
    def unmoved_since(self) -> float:
        return max(
            self.pace.lively_at, self.process.main.place_since, self.process.counters.looped_at
        )

    def fill(self, message: pb.Rank, stacks: StackTable) -> None:
        process, in_doubt = self.process, not self.pace.is_lively
        message.rank, message.uid = self.role.rank, self.uid
        message.observed_at, message.started_at = process.observed_at, process.started_at
        message.collective_at = self._collective_at
        process.fill(message.process, stacks, all_threads=in_doubt)
        children = self.children.living()
        message.workers, message.workers_bytes = len(children), sum(c.own_bytes for c in children)
        if not in_doubt:
            children = sorted(children, key=lambda child: -child.own_bytes)[:1]
            children = [child for child in children if child.main.stack]
        for child in children:
            child.fill(message.children.add(), stacks, all_threads=in_doubt)
        self.gpus.fill(message)
        message.healthy_samples = self._habits.samples
        message.visits = self._habits.visits(process.main.stack)
        message.native_stack = stacks.id_of(self.native_stack)
        if self.death:
            self._fill_exit(message.exit, self.death, stacks)
        for death in self.child_deaths:
            self._fill_exit(message.child_exits.add(), death, stacks)
        self._fill_from_probe(message, stacks)

    @property
    def _is_training(self) -> bool:
        return bool(self._collective_at or self.gpus.active_at or self.process.counters.changed_at)

    def _read(self) -> list[tuple[ProcessWatch, ProcessReading]]:
        detailed = not self.pace.is_lively
        reading = self.process.read(detailed=detailed, followed=self._followed)
        readings = [(self.process, reading)]
        if reading.stat.threads != self._thread_count:
            names = procfs.thread_names(self.pid)
            backend = [tid for tid, name in names.items() if name == _COLLECTIVE_THREAD]
            # A new thread takes its name only once it runs, so look until two looks agree.
            settled = self._followed[1:] == backend
            self._followed = [self.pid, *backend]
            self._thread_count = reading.stat.threads if settled else 0
        for child in list(self.children):
            with contextlib.suppress(OSError):
                readings.append((child, child.read(detailed=detailed)))
        return readings

    def _judge_liveliness(self, now: float) -> None:
        process, main = self.process, self.process.main
        backend = (process.threads.get(tid) for tid in self._followed[1:])
        ran = main.ran_at == now
        collected = any(thread and thread.turned_at == now for thread in backend)
        if collected:
            self._collective_at = now
        lively = (
            self.gpus.is_active(now)
            or main.io_at == now
            or (collected and ran)
            or (main.busy_at == now and not self.gpus.hides_work)
        )
        self.pace.observe(now, lively=lively, quiet=not ran or self.gpus.is_stuck)
        if lively:
            main.forget_places()
            self._habits.moved(now)

    def _note_habit(self) -> None:
        main = self.process.main
        self._habits.moved(self.process.counters.changed_at)
        if main.stack is not None and self._is_training:
            self._habits.note(main.stack, main.sampled_at)

    def _report_own_exit(self) -> None:
        code = zombie_code(self.pid, self.process.stat.start_ticks)
        at = self.process.observed_at
        self._tools.exits.endings.put(describe_ending(self.pid, at, code, self._siblings()))

    def _fill_exit(self, message: pb.Exit, death: Death, stacks: StackTable) -> None:
        process, ending, oom = death
        message.pid, message.at, message.alone = process.pid, ending.at, ending.alone
        message.name, message.own_bytes = (
            self._sources.masker.name(process.stat.name),
            process.own_bytes,
        )
        if ending.code is not None:
            message.code = ending.code
        message.oom, message.oom_proof = oom
        stack, at = process.last_in_program
        message.stack = stacks.id_of(stack)
        message.stack_at = process.main.confirmed_at if stack == process.main.stack else at

    def _fill_from_probe(self, message: pb.Rank, stacks: StackTable) -> None:
        facts = self._tools.probe_facts(self.pid)
        current = facts.stuck_answer_at >= max(self.process.main.frozen_since, self.pace.lively_at)
        if current:
            message.collectives.extend(facts.collectives)
        raised = facts.raised
        if (
            raised is None
            or raised.at < self.process.started_at
            or not (current or raised.uncaught)
        ):
            return
        if self._failure is None or self._failure[0] != raised.at:
            # A dead process has no root to read its source through; its launcher usually has.
            reader = self.role.launcher.pid if self.death else self.pid
            stack = self._sources.annotate(reader, self.process.started_at, raised.frames)
            self._failure = raised.at, stack
        text = raised.text if self._tools.settings.send_source else raised.text.partition(":")[0]
        message.failure.text = clean(self._sources.masker.prose(text))
        message.failure.at, message.failure.uncaught = raised.at, raised.uncaught
        message.failure.stack = stacks.id_of(self._failure[1])
