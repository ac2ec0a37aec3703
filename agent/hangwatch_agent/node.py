"""All jobs on this node: one round of observation, and the heartbeat that tells of it."""

import contextlib
import itertools
import logging
import queue
from collections.abc import Iterator

from hangwatch_agent import sockets
from hangwatch_agent.discovery.finder import Finder
from hangwatch_agent.discovery.roles import Basis, Role
from hangwatch_agent.discovery.table import Entry
from hangwatch_agent.part import Part, PartKey
from hangwatch_agent.rank import RankWatch
from hangwatch_agent.stack_table import StackTable
from hangwatch_agent.tools import Tools
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb

log = logging.getLogger(__name__)

_ROUTINE_DUMP_S, _FULL_NODE_DUMP_S = 4.0, 10.0
"""While all is well, the whole node gets one dump this often. More ranks cost more to watch, and
leave less for dumps.
"""
_SAMPLING_WAIT_S = 0.5
_KEPT_ENDED_PARTS = 64


class Node:
    def __init__(self, tools: Tools) -> None:
        self.parts: list[Part] = []
        self.has_seen_ranks = False
        self.finder = Finder(
            tools.readers, tools.settings.root_pid, lambda pid: tools.probe_facts(pid).identity
        )
        self._tools = tools
        self._watches: dict[int, tuple[Part, RankWatch]] = {}
        self._serials = itertools.count()
        self._routine_at = 0.0

    def living(self) -> Iterator[RankWatch]:
        return (rank for part in self.parts for rank in part.living)

    def observe(self, now: float) -> None:
        tools = self._tools
        self.finder.refresh(now)
        self._reconcile(now)
        ranks = list(self.living())
        tools.kernel_log.poll()
        if not ranks:
            return
        tools.gpus.poll()
        known_pids = set(self.finder.table.entries) if tools.gpus.gpus else set()
        for rank in ranks:
            rank.gpus.update(known_pids, now)
            rank.children.update(self._descendants(rank), now)
            if rank.role.basis != Basis.VARIABLES and not tools.probe_facts(rank.pid).identity:
                tools.ask_probe(rank.pid, stuck=False)
        connections: dict[int, sockets.Connection] = {}
        if not all(rank.pace.is_lively for rank in ranks):
            with contextlib.suppress(OSError):
                connections = tools.readers.read("sockets", sockets.connections)
                if tools.fabric.counters:
                    tools.readers.read("fabric", lambda: tools.fabric.read(now))
        for part in self.parts:
            part.observe(connections, now)
        if now - self._routine_at >= (_FULL_NODE_DUMP_S if len(ranks) > 4 else _ROUTINE_DUMP_S):
            self._routine_at = now
            min(ranks, key=lambda rank: rank.process.attempted_at).sample()
        tools.sampler.collect(_SAMPLING_WAIT_S)

    def take_endings(self) -> bool:
        """Whether any of them is news."""
        news = False
        with contextlib.suppress(queue.Empty):
            while ending := self._tools.exits.endings.get_nowait():
                news |= any(part.take_ending(ending) for part in self.parts)
        return news

    def heartbeat(self, stacks: StackTable, sequence: int, now: float) -> pb.Heartbeat:
        settings, heartbeat = self._tools.settings, stacks.begin()
        heartbeat.node, heartbeat.clock, heartbeat.sequence = settings.node, now, sequence
        heartbeat.allows_native, heartbeat.allows_kill = settings.allow_native, settings.allow_kill
        for part in self.parts:
            # The ports are the node's, so their traffic is this job's only if no other job is busy.
            shared = any(
                rank.pace.is_lively and other.key.identity != part.key.identity
                for other in self.parts
                if other is not part
                for rank in other.living
            )
            fabric_at = 0.0 if shared else self._tools.fabric.moved_at
            part.fill(heartbeat.parts.add(), stacks, fabric_at=fabric_at)
            if not part.living and part.last_sent is None:
                part.last_sent = sequence
        return heartbeat

    def forget_delivered(self, acknowledged: int) -> None:
        kept = [p for p in self.parts if p.last_sent is None or p.last_sent > acknowledged]
        ended = [part for part in kept if not part.living]
        # With no coordinator for a long time, clean ends make room first.
        ended.sort(key=lambda part: not part.has_failure)
        self.parts = [part for part in kept if part not in ended[_KEPT_ENDED_PARTS:]]

    def _descendants(self, rank: RankWatch) -> list[Entry]:
        """Without other ranks: Lightning's first rank is the parent of the rest."""
        found = [e for e in rank.role.entry.children.values() if e.pid not in self._watches]
        for entry in found:
            found.extend(e for e in entry.children.values() if e.pid not in self._watches)
        return found

    def _reconcile(self, now: float) -> None:
        roles, entries = self.finder.roles, self.finder.table.entries
        for pid, (part, rank) in list(self._watches.items()):
            role = roles.get(pid)
            if entries.get(pid) is not rank.role.entry:
                del self._watches[pid]
            elif rank.death is None and not (role and _same_seat(role, rank.role)):
                del self._watches[pid]
                part.withdraw(rank)
            elif role:
                rank.role = role
        self.parts = [part for part in self.parts if part.ranks]
        for pid, role in sorted(roles.items(), key=lambda item: item[1].entry.stat.start_ticks):
            is_new = pid not in self._watches and len(self._watches) < limits.RANKS_PER_AGENT
            if is_new and (part_with_room := self._part_for(role)):
                self._watches[pid] = part_with_room, part_with_room.add(role, now)
                self.has_seen_ranks = True

    def _part_for(self, role: Role) -> Part | None:
        key = PartKey.of(role)
        for part in self.parts:
            if part.key == key and part.has_room_for(role):
                return part
        if len(self.parts) >= limits.PARTS_PER_AGENT:
            return None
        self.parts.append(Part(role, self._tools, next(self._serials)))
        log.info("watching %s (world size %d)", self.parts[-1].name, role.world_size)
        return self.parts[-1]


def _same_seat(new: Role, old: Role) -> bool:
    guessed = (new.basis < Basis.VARIABLES) == (old.basis < Basis.VARIABLES)
    return guessed and (new.rank, new.world_size) == (old.rank, old.world_size)
