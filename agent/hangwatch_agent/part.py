"""The ranks of one attempt of one job on this node."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from hangwatch_agent import procfs, pyspy
from hangwatch_agent.discovery import identity, variables
from hangwatch_agent.discovery.roles import Basis, Role, info, is_candidate
from hangwatch_agent.discovery.table import Entry
from hangwatch_agent.exits import Ending
from hangwatch_agent.masking import Masker
from hangwatch_agent.memory import MemoryWatch, OomAnswer
from hangwatch_agent.process import ProcessWatch
from hangwatch_agent.rank import Death, RankWatch
from hangwatch_agent.sockets import Connection
from hangwatch_agent.source import Sources, Stack
from hangwatch_agent.stack_table import StackTable
from hangwatch_agent.tools import Tools
from hangwatch_proto import watch_pb2 as pb

log = logging.getLogger(__name__)

_NOT_ASKED = OomAnswer(pb.Exit.NO, "")
_CRASHES = {
    -signal.SIGKILL,
    -signal.SIGBUS,
    -signal.SIGSEGV,
    -signal.SIGABRT,
    -signal.SIGILL,
    -signal.SIGFPE,
}


class PartKey(NamedTuple):
    launcher: Entry
    identity: str
    world_size: int
    attempt: int

    @classmethod
    def of(cls, role: Role) -> "PartKey":
        facts = info(role.witness)
        job = identity.identity(facts.uid, facts.environment)
        return cls(role.launcher, job, role.world_size, variables.attempt(facts.environment))


class Part:
    def __init__(self, role: Role, tools: Tools, serial: int) -> None:
        facts = info(role.witness)
        self.key, self.id = PartKey.of(role), f"{os.getpid()}-{serial}"
        self.ranks: dict[int, RankWatch] = {}
        self.interrupted = self.killed = False
        self.launcher_exit_code: int | None = None
        self.last_sent: int | None = None
        """The first heartbeat that told of its end."""
        self._tools = tools
        masker = Masker.for_process(facts.arguments, facts.environment)
        self._sources = Sources(tools.readers, masker, send_text=tools.settings.send_source)
        self.name = pyspy.clean(masker.name(_name(role)))[:100]
        self._memory = MemoryWatch(tools.kernel_log)
        self._launcher_stack: Stack | None = None
        self._master_names = self._find_master_names(role)

    @property
    def living(self) -> list[RankWatch]:
        return [rank for rank in self.ranks.values() if rank.death is None]

    @property
    def has_failure(self) -> bool:
        return any(rank.death and rank.death.ending.code != 0 for rank in self.ranks.values())

    def has_room_for(self, role: Role) -> bool:
        return (
            role.rank not in self.ranks
            and bool(self.living or not self.ranks)
            and not self.has_failure
        )

    def add(self, role: Role, now: float) -> RankWatch:
        rank = RankWatch(role, self._sources, self._tools, self._rank_pids, now)
        self.ranks = {**self.ranks, role.rank: rank}  # A new dict: the exit thread reads it.
        return rank

    def withdraw(self, rank: RankWatch) -> None:
        self.ranks = {number: other for number, other in self.ranks.items() if other is not rank}

    def observe(self, connections: Mapping[int, Connection], now: float) -> None:
        living = self.living
        if not living:
            return
        with contextlib.suppress(OSError):
            reading = partial(self._memory.read, living[0].pid, self._all_pids(), now)
            self._tools.readers.read(self._memory, reading)
        for rank in living:
            rank.observe(connections)
            rank.sample_as_needed(now, memory_climbs=self._memory.climbs_fast)
        if self._memory.is_tight:
            for rank in living:
                rank.children.measure_one(now)

    def take_ending(self, ending: Ending) -> bool:
        """Whether it is news for the coordinator."""
        for rank in self.ranks.values():
            if rank.pid == ending.pid and rank.death is None:
                if ending.code != 0 and not self.has_failure:
                    self._look_at_launcher(ending)
                rank.death = Death(rank.process, ending, self._ask_about_memory(ending))
                return True
            if child := rank.children.watches.get(ending.pid):
                oom = self._ask_about_memory(ending)
                if ending.code in _CRASHES or oom.verdict >= pb.Exit.LIKELY:
                    rank.child_deaths.append(Death(child, ending, oom))
                    return True
        return False

    def take_native_stacks(self) -> None:
        for rank in self.living:
            rank.native_stack = None
            # py-spy cannot pause a stopped process, and would block on one in state D.
            if rank.process.stat.state in "RS":
                with contextlib.suppress(pyspy.StackError):
                    rank.native_stack = rank.process.sample(native=True)[0].stack

    def kill_if_unmoved(self, still_for_s: float) -> None:
        """The caller has just observed and sampled every rank."""
        now = time.monotonic()
        for rank in self.living:
            if now - rank.unmoved_since < still_for_s or now - rank.process.observed_at > 5:
                log.warning("not ending %s: rank %d may have moved", self.name, rank.role.rank)
                return
        self.killed = True
        for rank in self.living:
            _kill(rank.process)
        # Afterwards, because this blocks if nobody reads our stderr.
        log.warning("ending the ranks of %s, as --kill-on asks", self.name)

    def fill(self, message: pb.JobPart, stacks: StackTable, *, fabric_at: float) -> None:
        message.key, message.name, message.identity = self.id, self.name, self.key.identity
        message.attempt, message.world_size = self.key.attempt, self.key.world_size
        message.master_names.extend(self._master_names)
        message.fabric_at, message.killed = fabric_at, self.killed
        message.may_be_partial = all(
            rank.role.basis < Basis.VARIABLES and rank.process.has_remote_peers
            for rank in self.ranks.values()
        )
        message.launcher.interrupted = self.interrupted
        message.launcher.stack = stacks.id_of(self._launcher_stack)
        if self.launcher_exit_code is not None:
            message.launcher.exit_code = self.launcher_exit_code
        self._memory.fill(message.memory)
        for rank in self.ranks.values():
            rank.fill(message.ranks.add(), stacks)

    def _rank_pids(self) -> list[int]:
        return [rank.pid for rank in self.living]

    def _all_pids(self) -> set[int]:
        return {p.pid for rank in self.ranks.values() for p in (rank.process, *rank.children)}

    def _find_master_names(self, role: Role) -> list[str]:
        facts = info(role.witness)
        if role.basis < Basis.VARIABLES:
            return [
                identity.digest(
                    identity.boot_id(), role.launcher.pid, role.launcher.stat.start_ticks
                )
            ]
        local_size = variables.number(facts.environment, "LOCAL_WORLD_SIZE") or 0
        return identity.master_names(
            facts.environment,
            facts.network,
            spans_nodes=local_size < role.world_size,
            readers=self._tools.readers,
        )

    def _ask_about_memory(self, ending: Ending) -> OomAnswer:
        if ending.code not in (None, -signal.SIGKILL) or self.killed:
            return _NOT_ASKED
        try:
            explain = partial(self._memory.explain, ending.pid, self._all_pids(), ending.at)
            return self._tools.readers.read(("oom", self.id), explain, 3.0)
        except OSError as error:
            return OomAnswer(pb.Exit.UNREADABLE, pyspy.clean(f"cannot read OOM counters: {error}"))

    def _look_at_launcher(self, ending: Ending) -> None:
        """Its stack shows whether it is reacting to this rank, or was itself told to stop."""
        launcher = self.key.launcher
        if launcher.pid in self._rank_pids():
            # On Ctrl-C, Lightning's first rank drops its SIGTERM handler and kills all the others.
            last = ending.last_sibling
            is_lightning = self.living[0].role.basis is Basis.VARIABLES
            was_killed = ending.code == -signal.SIGKILL
            if is_lightning and was_killed and last and last.parent_pid != launcher.pid:
                has_torn_down = not last.caught_signals & 1 << signal.SIGTERM - 1
                self.interrupted |= has_torn_down or len(self.living) > 2
        elif info(launcher).is_launcher:
            with contextlib.suppress(OSError, pyspy.StackError):
                threads = self._tools.readers.read(launcher, partial(pyspy.dump, launcher.pid))
                for thread in threads[-1:]:
                    self._launcher_stack = self._sources.annotate(
                        launcher.pid, launcher.stat.started_at, thread.frames, libraries=True
                    )


def _name(role: Role) -> str:
    named = (
        role.launcher
        if info(role.entry).is_multiprocessing_child and is_candidate(role.launcher)
        else role.entry
    )
    return os.path.basename(info(named).program) or named.stat.name


def _kill(process: ProcessWatch) -> None:
    """Through a pidfd where there is one, so that a reused pid cannot be hit."""
    try:
        descriptor = os.pidfd_open(process.pid)
    except (OSError, AttributeError):
        descriptor = None
    try:
        if procfs.stat(process.pid).start_ticks != process.stat.start_ticks:
            return
        if descriptor is None:
            os.kill(process.pid, signal.SIGKILL)
        else:
            signal.pidfd_send_signal(descriptor, signal.SIGKILL)
    except PermissionError:
        log.warning("may not kill pid %d: the agent needs its user, or CAP_KILL", process.pid)
    except OSError:
        pass
    finally:
        if descriptor is not None:
            os.close(descriptor)
