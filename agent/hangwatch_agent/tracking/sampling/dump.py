"""Takes one dump: the stacks of all Python threads of a process, from its probe or with py-spy."""

import time
from typing import NamedTuple

from hangwatch_agent.base.frames import RawThread
from hangwatch_agent.linux import threads
from hangwatch_agent.stacks import pyspy
from hangwatch_agent.stacks.source import Stack
from hangwatch_agent.tracking.processes.process import UNMATCHED_IDS, ProcessTracker, SampledThread
from hangwatch_proto import limits

_PROBE_FOLDER = "hangwatch_agent/probe/site/"
_PROBE_ANSWER_S = 0.5
"""A probe that takes longer than this most likely waits for the GIL."""


class Dump(NamedTuple):
    """The threads of a process at one moment, the main one first."""

    at: float
    threads: list[SampledThread]


def has_answering_probe(process: ProcessTracker, now: float) -> bool:
    """Tell whether the process has a probe that is likely to get the GIL."""
    link = process.probe
    if link is None or process.is_stopped:
        return False
    return link.is_connected and not link.facts.is_silent(now)


def dump_with_probe(process: ProcessTracker) -> Dump | None:
    """Return the probe's dump, or None if py-spy has to take it. This runs on a reader thread."""
    at = time.monotonic()
    answer = process.probe and process.probe.dump(_PROBE_ANSWER_S)
    return Dump(at, _identified(process, answer.threads)) if answer else None


def dump_with_py_spy(process: ProcessTracker, *, native: bool = False) -> Dump:
    """Return py-spy's dump, or raise StackError. This runs on a reader thread."""
    at = time.monotonic()
    dumped = [
        thread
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
    sampled, stacks = [], dict[tuple[object, ...], Stack]()
    for tid, raw in [(process.pid, main), *others][: limits.THREADS_PER_PROCESS]:
        # The threads of a pool all stand in one place.
        if (places := tuple(frame[:3] for frame in raw.frames)) not in stacks:
            stacks[places] = process.sources.annotate(process.pid, process.started_at, raw.frames)
        sampled.append(SampledThread(tid, raw, stacks[places]))
    return sampled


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
