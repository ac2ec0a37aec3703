"""Takes one dump: the stacks of all Python threads of a process, from its probe or with py-spy."""

import time
from typing import NamedTuple

from hangwatch_agent.base.frames import RawThread
from hangwatch_agent.linux import threads
from hangwatch_agent.stacks import pyspy
from hangwatch_agent.tracking.processes.process import UNMATCHED_IDS, ProcessTracker, SampledThread
from hangwatch_proto import limits

_PROBE_FOLDER = "hangwatch_agent/probe/site/"


class Dump(NamedTuple):
    """The threads of a process at one moment, the main one first."""

    at: float
    threads: list[SampledThread]


def dump_with_py_spy(process: ProcessTracker, *, native: bool = False) -> Dump:
    """Raises StackError. This runs on a reader thread, and changes nothing."""
    at = time.monotonic()
    dumped = [
        RawThread(*thread)
        for thread in pyspy.dump(process.pid, native=native)
        if not (thread.frames and _PROBE_FOLDER in thread.frames[-1].file)
    ]
    if not dumped:
        raise pyspy.StackError("py-spy found no Python thread")
    return Dump(at, _identified(process, dumped[::-1]))


def _identified(process: ProcessTracker, dumped: list[RawThread]) -> list[SampledThread]:
    """Give the threads, which come oldest first, their ids in our /proc and their source lines."""
    found = list(zip(_thread_ids(process.pid, dumped), dumped, strict=True))
    main = next((raw for tid, raw in found if tid == process.pid), None)
    # A fork keeps its parent's thread id in some Python versions.
    main = main or next((raw for raw in dumped if raw.name == "MainThread"), dumped[0])
    others = [(tid, raw) for tid, raw in found if raw is not main]
    annotate = process.sources.annotate
    return [
        SampledThread(tid, raw, annotate(process.pid, process.started_at, raw.frames))
        for tid, raw in [(process.pid, main), *others][: limits.THREADS_PER_PROCESS]
    ]


def _thread_ids(pid: int, dumped: list[RawThread]) -> list[int]:
    """Return each thread's id in our /proc, or else a stand-in that is the same in every dump."""
    try:
        ours = threads.our_ids(pid)
    except OSError:  # It has just exited.
        ours = {}
    handles = [thread.handle for thread in dumped if not thread.id]
    by_handle = threads.ids_of_pthreads(pid, handles, ours) if handles else {}
    return [
        ours.get(thread.id or by_handle.get(thread.handle, 0))
        or UNMATCHED_IDS + hash((thread.id, thread.handle)) % UNMATCHED_IDS
        for thread in dumped
    ]
