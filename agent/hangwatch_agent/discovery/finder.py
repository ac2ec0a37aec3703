"""Looks at processes as often as they deserve, and keeps the list of ranks."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from hangwatch_agent.base.deadline import Overdue, ReaderPool
from hangwatch_agent.discovery.inspection import inspect, read_hints
from hangwatch_agent.discovery.launchers import launcher_of_title
from hangwatch_agent.discovery.model import (
    Inspection,
    ProcessEntry,
    RankRole,
    RankSource,
    info,
    is_candidate,
)
from hangwatch_agent.discovery.roles import Probed, find_roles, wraps
from hangwatch_agent.discovery.table import ProcessTable
from hangwatch_agent.linux import procfs
from hangwatch_agent.probe.client import ProbeLink
from hangwatch_agent.stacks.pyspy import StackError

_MAX_HINT_READS = 12
"""How often the stack of one process is searched for its rank."""
_LOOKING_S = 2.0
"""Time for looking in one round, so that a crowded or sick node does not stop the heartbeats."""
_LOOKING_AGAIN_S = 0.005
"""Time in one round for processes that are older than `_OLD_S`, and seldom change."""
_OLD_S = 30.0
_REASSIGN_S = 30.0
"""How often the ranks are worked out anew although nothing seems to have changed."""


class RankFinder:
    """Keeps the list of this node's ranks current."""

    def __init__(
        self,
        readers: ReaderPool,
        root_pid: int | None,
        probed: Probed,
        ask_probe: Callable[[ProcessEntry], ProbeLink | None] = lambda entry: None,
    ) -> None:
        """`ask_probe` asks a process's probe for its rank, and `probed` gives the answer later."""
        self._ask_probe = ask_probe
        self.table = ProcessTable(readers, root_pid)
        self.roles: dict[int, RankRole] = {}
        self.closed_to_us = 0
        """How many Python processes we may not look into."""
        self._readers, self._probed, self._scoped = readers, probed, root_pid is not None
        self._open: list[ProcessEntry] = []
        """The processes that may yet tell us something."""
        self._reassign_at = 0.0
        self._changed = False
        self._probed_ranks: list[tuple[int, int] | None] = []

    def refresh(self, now: float) -> bool:
        """Look at the processes, and return whether any in scope has come, gone or changed."""
        has_changed = self.table.refresh(now)
        if has_changed:
            self._list_open_entries()
        has_changed |= self._look_at_due(now)
        probed_ranks = [self._probed(pid) for pid in self.roles]
        has_changed |= probed_ranks != self._probed_ranks
        # What one pass concludes about wrappers and orphans takes effect in the next.
        if has_changed or self._changed or now >= self._reassign_at:
            self._reassign_at = now + _REASSIGN_S
            self._assign_roles()
            self._list_open_entries()
        self._changed, self._probed_ranks = has_changed, probed_ranks
        return has_changed

    def _list_open_entries(self) -> None:
        entries = self.table.entries.values()
        self._open = [entry for entry in entries if entry.in_scope and not self._is_settled(entry)]

    def _look_at_due(self, now: float) -> bool:
        """Inspect the processes that are due, and return whether any has changed."""
        has_changed, spare_s = False, _LOOKING_AGAIN_S
        for entry in sorted((e for e in self._open if e.is_due(now)), key=lambda e: e.looked_at):
            is_old = entry.looked_at and now - entry.seen_at > _OLD_S
            if is_old and spare_s <= 0:
                continue
            started_at, before = time.monotonic(), _facts(entry)
            self._look(entry, now)
            has_changed |= _facts(entry) != before or entry.pid not in self.table.entries
            spare_s -= time.monotonic() - started_at if is_old else 0
            if time.monotonic() > now + _LOOKING_S:
                break
        return has_changed

    def _assign_roles(self) -> None:
        entries = [entry for entry in self.table.entries.values() if entry.in_scope]
        self.closed_to_us = sum(
            e.info is None and e.stat.name.startswith("python") and not e.stat.is_dying
            for e in entries
        )
        self._mark_orphans()
        found = find_roles(entries, self._probed, scoped=self._scoped)
        for role in found.values():
            for ancestor in filter(is_candidate, role.entry.ancestors()):
                ancestor.is_bystander |= role.source > RankSource.ALONE and wraps(ancestor, role)
        # These are left out of one pass, so that they are taken up anew in their own job.
        if moved := self._moved_to_another_world(found):
            self._reassign_at = 0.0
        self.roles = {
            pid: role
            for pid, role in self.roles.items()
            if self.table.entries.get(pid) is role.entry
            and not (pid in moved or self._is_displaced(role, found))
        }
        for pid, role in found.items():
            if pid not in moved and self._improves(role):
                self.roles[pid] = role

    def _moved_to_another_world(self, found: dict[int, RankRole]) -> set[int]:
        """Return the workers that turn out to be of another replica, as more get titles."""
        titled = {pid: role for pid, role in self.roles.items() if role.source is RankSource.TITLE}
        if not (titled.keys() <= found.keys() and found.keys() - self.roles.keys()):
            return set()
        return {pid for pid, role in titled.items() if found[pid].launcher is not role.launcher}

    def _mark_orphans(self) -> None:
        for pid, role in self.roles.items():
            if self.table.entries.get(pid) is not role.entry:
                for orphan in role.entry.descendants():
                    orphan.is_bystander |= orphan.pid not in self.roles

    def _improves(self, role: RankRole) -> bool:
        """Return whether a role tells more than the known one. Evidence fades as a job ends."""
        known = self.roles.get(role.entry.pid)
        if known is None:
            return role.source > RankSource.ALONE or not self.roles
        return (role.source, role.world_size, role.rank) > (
            known.source,
            known.world_size,
            known.rank,
        )

    def _is_displaced(self, role: RankRole, found: dict[int, RankRole]) -> bool:
        if role.entry.pid in found:
            return False
        if not is_candidate(role.entry):
            return True
        for other in found.values():
            if role.entry in other.entry.ancestors() and wraps(role.entry, other):
                return True
            if role.entry is other.engine:
                return True
            twin = (other.launcher, other.rank) == (role.launcher, role.rank)
            if twin and other.source >= RankSource.VARIABLES and not role.entry.stat.is_dying:
                return True
        return False

    def _is_settled(self, entry: ProcessEntry) -> bool:
        """Return whether it is a rank with a number and a group, or the inspected child of one."""
        for member in (entry, *entry.ancestors()):
            role = self.roles.get(member.pid)
            if role and role.source >= RankSource.VARIABLES and info(member).has_backend:
                return member is entry or entry.info is not None
        return False

    def _look(self, entry: ProcessEntry, now: float) -> None:
        entry.looked_at = now
        try:
            stat, facts = self._readers.read(("inspect", entry.pid), partial(_inspect, entry))
        except OSError:
            return
        if stat.start_ticks != entry.stat.start_ticks:
            self.table.remove(entry.pid)
            return
        if facts and facts.has_torch and not facts.has_backend and is_candidate(entry):
            # Not every backend names a thread: the NCCL backend of torch 2.16 does not.
            self._ask_probe(entry)
            facts = replace(facts, has_backend=self._probed(entry.pid) is not None)
        if facts and facts.has_backend and not info(entry).has_backend:
            entry.hint_reads = min(entry.hint_reads, _MAX_HINT_READS - 2)
        if facts and facts.arguments != info(entry).arguments and entry.info:
            entry.is_bystander = False  # It has become another program.
        entry.stat, entry.info = stat, facts or entry.info
        if self._needs_hints(entry):
            self._read_hints(entry)
            parent = entry.parent
            if entry.hints and entry.hints.spawn_index is not None and parent and not parent.hints:
                self._read_hints(parent)

    def _needs_hints(self, entry: ProcessEntry) -> bool:
        facts, role = info(entry), self.roles.get(entry.pid)
        if not is_candidate(entry) or entry.hint_reads >= _MAX_HINT_READS or entry.stat.is_dying:
            return False
        if role and role.source >= RankSource.VARIABLES:
            return False
        if launcher_of_title(facts.title).find_ranks:
            return False
        if any(info(ancestor).has_backend for ancestor in entry.ancestors()):
            return facts.has_backend
        if facts.has_backend:
            return "RANK" not in facts.environment or facts.is_multiprocessing_child
        indexed = entry.hints is not None and entry.hints.spawn_index is not None
        return facts.has_torch and facts.is_multiprocessing_child and not indexed

    def _read_hints(self, entry: ProcessEntry) -> None:
        read = partial(read_hints, entry.pid, self._ask_probe(entry))
        try:
            entry.hints = self._readers.read(("hints", entry.pid), read)
        except (Overdue, StackError):
            entry.hint_reads += 1
            return
        # On a network file system, the imports before the rank's function take minutes.
        if not entry.hints.is_importing or entry.pid in self.roles:
            entry.hint_reads += 1


def _facts(entry: ProcessEntry) -> tuple[object, ...]:
    """Return all that a process's role depends on."""
    return entry.info, entry.hints, entry.stat.name, entry.stat.is_fork, entry.stat.is_dying


def _inspect(entry: ProcessEntry) -> tuple[procfs.Stat, Inspection | None]:
    stat = procfs.stat(entry.pid)
    unchanged = entry.info and not entry.info.is_python and stat.name == entry.stat.name
    if stat.is_dying or (unchanged and stat.threads == entry.stat.threads):
        return stat, None
    facts = inspect(entry.pid, stat, entry.info)
    # In the middle of an exec or an exit, a process has no arguments.
    return stat, facts if facts.arguments or not facts.is_python else None
