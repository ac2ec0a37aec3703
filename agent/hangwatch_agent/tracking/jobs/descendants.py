"""Finds the processes that belong to a job's ranks, so that a kill leaves none of them behind."""

import contextlib
import os
import signal
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.discovery.model import ProcessEntry
from hangwatch_agent.linux import procfs

_CLEANERS = (b"multiprocessing.resource_tracker", b"/torch_shm_manager\0")
"""These free a job's shared memory once all its other processes are gone, and then exit."""
_OUR_PROGRAMS = {b"hangwatch", b"hangwatch-agent", b"hangwatch-coordinator"}
_PROBE_THREAD = "hangwatch_probe"


class Process(NamedTuple):
    """A process as it is now. Its pid and its start time together name it for ever."""

    pid: int
    start_ticks: int
    parent_pid: int
    session: int


class _Traits(NamedTuple):
    """What tells whether a process is a rank's doing, and whether it is safe to kill."""

    command: bytes
    tracer_pid: int
    ignores_quit: bool
    """A script's shell sets this for each command that it starts with `&`."""
    input_pipes: set[str]
    output_pipes: set[str]

    @property
    def is_hangwatch(self) -> bool:
        words = self.command.split(b"\0")[:3]  # An interpreter and its option may come first.
        return any(os.path.basename(word) in _OUR_PROGRAMS for word in words)


def descendants(
    ranks: Sequence[ProcessEntry], others: Collection[int], readers: ReaderPool
) -> list[Process]:
    """Returns the living descendants of ranks, without the pids in `others` and all below those.

    An orphan counts while it is in the session of a rank or of a descendant. One that has left for
    a session of its own is a daemon, such as a shared ssh connection, and may serve others.

    After `server & exec python train.py`, a rank has children that it never started. These are
    left out with all below them, as are hangwatch's processes and those under a tracer.
    """
    pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())
    readings = (readers.try_read(("stat", pid), partial(_read, pid)) for pid in pids)
    processes = {each.pid: each for each in readings if each}
    children, sessions = defaultdict(list), defaultdict(list)
    for each in processes.values():
        children[each.parent_pid].append(each)
        sessions[each.session].append(each)

    def living(entries: Sequence[ProcessEntry]) -> list[Process]:
        found = ((processes.get(entry.pid), entry.stat.start_ticks) for entry in entries)
        return [each for each, start_ticks in found if each and each.start_ticks == start_ticks]

    def family(roots: Sequence[Process], without: Collection[int]) -> dict[int, Process]:
        found, waiting = {}, list(roots)
        while waiting:
            each = waiting.pop()
            if each.pid not in found and each.pid not in without:
                found[each.pid] = each
                # Whatever is in the session that a process leads has come from that process.
                waiting += children[each.pid] + sessions[each.pid]
        return found

    rank_pids = {rank.pid for rank in ranks}
    own_sessions = rank_pids | {rank.session for rank in living(ranks)}
    seen = living([entry for rank in ranks for entry in rank.descendants()])
    roots = living(ranks) + [each for each in seen if each.session in own_sessions]
    spared = family([processes[pid] for pid in processes.keys() & others], without=rank_pids)
    found = family(roots, without=spared.keys() | {os.getpid()})
    looks = ((pid, readers.try_read(("traits", pid), partial(_traits, pid))) for pid in found)
    traits = {pid: each for pid, each in looks if each}

    exempt = found.keys() - traits.keys()  # What cannot be checked is not killed.
    exempt |= _inherited_from_shell(ranks, traits)
    for pid, its in traits.items():
        if its.is_hangwatch:
            exempt.add(pid)
        if its.tracer_pid:
            exempt |= {pid, its.tracer_pid}
    for rank in living(ranks):
        if began := readers.try_read(("began", rank.pid), partial(_program_start, rank.pid)):
            below = family([rank], without=rank_pids - {rank.pid}).values()
            exempt |= {each.pid for each in below if (each.start_ticks, each.pid) < began}

    spared = family([found[pid] for pid in found.keys() & exempt], without=rank_pids)
    return [
        each
        for pid, each in found.items()
        if pid not in rank_pids
        and pid not in spared
        and not any(name in traits[pid].command for name in _CLEANERS)
    ]


def _inherited_from_shell(ranks: Sequence[ProcessEntry], traits: dict[int, _Traits]) -> set[int]:
    """Returns the children that a shell ran in the background, and the readers of a rank's log."""
    of_ranks = [traits[rank.pid] for rank in ranks if rank.pid in traits]
    logs = {pipe for each in of_ranks for pipe in each.output_pipes}
    found = {pid for pid, each in traits.items() if each.input_pipes & logs}
    if not any(each.ignores_quit for each in of_ranks):  # Otherwise all children inherit that.
        children = {pid for rank in ranks for pid in rank.children}
        found |= {pid for pid in children & traits.keys() if traits[pid].ignores_quit}
    return found


def _program_start(pid: int) -> tuple[int, int] | None:
    """Returns the start time and id of the probe's thread, which starts before the job's code.

    The kernel keeps no time of an `exec`. Within one tick, the id tells what started first.
    """
    tids = [tid for tid, name in procfs.thread_names(pid).items() if name == _PROBE_THREAD]
    return min(((procfs.thread_stat(pid, tid).start_ticks, tid) for tid in tids), default=None)


def _read(pid: int) -> Process:
    stat = procfs.stat(pid)
    return Process(pid, stat.start_ticks, stat.parent_pid, os.getsid(pid))


def _traits(pid: int) -> _Traits:
    status = dict(line.partition(":")[::2] for line in procfs.read_lines(f"/proc/{pid}/status"))
    return _Traits(
        command=procfs.read(f"/proc/{pid}/cmdline"),
        tracer_pid=int(status.get("TracerPid", "0")),
        ignores_quit=bool(int(status.get("SigIgn", "0"), 16) & 1 << signal.SIGQUIT - 1),
        input_pipes=_pipes(pid, 0),
        output_pipes=_pipes(pid, 1, 2),
    )


def _pipes(pid: int, *descriptors: int) -> set[str]:
    targets = set()
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            targets.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return {target for target in targets if target.startswith("pipe:")}
