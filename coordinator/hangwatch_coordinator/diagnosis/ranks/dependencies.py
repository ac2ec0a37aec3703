"""Finds the threads and child processes that a waiting thread may depend on.

While one of those works, the waiting thread counts as working too.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hangwatch_coordinator.catalog.kernel import kernel_wait
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.diagnosis.ranks.limits import JUST_BEFORE_S
from hangwatch_coordinator.model.assessment import Role, WaitLink
from hangwatch_coordinator.model.evidence import NEVER, Process, Rank, Thread
from hangwatch_coordinator.model.stacks import Frame, Stack, user_frame_of
from hangwatch_coordinator.model.terms import Wait
from hangwatch_proto.formats.process_names import DATA_WORKER_NAME
from hangwatch_proto.frames.facts import BlockKind
from hangwatch_proto.frames.locations import STANDARD_LIBRARY

_DATA_WORKER_MARKS = (Mark.DATA_WORKER, Mark.FORKS_DATA_WORKER)


class Dependency(NamedTuple):
    """A thread that a wait may depend on."""

    process: Process
    thread: Thread
    role: Role
    is_awaited: bool
    """The wait is known to lead there, as opposed to merely possibly."""


def dependencies_of(rank: Rank, link: WaitLink) -> list[Dependency]:
    """Return the threads and children whose work could end this wait of a rank."""
    process, thread, wait = link.process, link.thread, link.wait
    if len(process.threads) == 1 and not rank.children:
        return []
    children = [child for child in rank.children if child.parent_pid == process.pid]
    if process is rank.process:  # Orphans too: a shell may have left its command behind.
        family = {process.pid, *(child.pid for child in rank.children)}
        engine = engine_of(rank)
        children += [c for c in rank.children if c.parent_pid not in family and c is not engine]
    others = [other for other in process.threads if other is not thread and other.stack]
    if thread.stack is None:
        return [_child(child, is_awaited=wait is Wait.CHILD) for child in children]
    if wait is Wait.DATALOADER:
        return _data_loader_dependencies(link, others, children)
    children = [child for child in children if not loads_data(child)]
    if wait in (Wait.JOIN, Wait.EXITING):
        return _join_dependencies(link, thread.stack, others, children)
    is_pipe = wait is Wait.IO and not thread.target.startswith(("socket to", "/"))
    if wait in (Wait.CHILD, Wait.FUTURE, Wait.BARRIER) or is_pipe:
        return _task_dependencies(link, others, children)
    if wait in (Wait.QUEUE, Wait.LOCK, Wait.FUTEX):
        return _feeders(link, others) + _shared_queue_dependencies(wait, thread.stack, children)
    return _polling_dependencies(link, others, children)


def engine_of(rank: Rank) -> Process | None:
    """Return a server's engine, which an agent lists among the children of its first worker."""
    return next((each for each in rank.children if each.pid == rank.process.parent_pid), None)


def is_data_worker(stack: Stack | None, name: str = "") -> bool:
    """Return whether a child with this stack and process name is a DataLoader's worker."""
    return name == DATA_WORKER_NAME or not meaning_of(stack).marks.isdisjoint(_DATA_WORKER_MARKS)


def loads_data(child: Process) -> bool:
    """Return whether a living child is a DataLoader's worker."""
    return is_data_worker(child.main_thread.stack, child.name)


def _data_loader_dependencies(
    link: WaitLink, others: list[Thread], children: list[Process]
) -> list[Dependency]:
    """Return the workers and pinning threads that a wait for a DataLoader's batch depends on."""

    def is_awaited(child: Process) -> bool:
        return not _is_idle_worker(child) if loads_data(child) else _never_started(link, child)

    workers = [c for c in children if loads_data(c) or c.main_thread.stack is None]
    pinners = [other for other in others if has_mark(other.stack, Mark.PIN_MEMORY)]
    return [Dependency(w, w.main_thread, Role.DATA_WORKER, is_awaited(w)) for w in workers] + [
        _thread(link.process, pinner, is_awaited=False) for pinner in pinners
    ]


def _never_started(link: WaitLink, child: Process) -> bool:
    """Return whether a child is stuck inside its fork, where py-spy may find no interpreter."""
    return (
        child.name == link.process.name
        and child.started_at > link.since - JUST_BEFORE_S
        and kernel_wait(child.main_thread) is Wait.FUTEX
    )


def _join_dependencies(
    link: WaitLink, stack: Stack, others: list[Thread], children: list[Process]
) -> list[Dependency]:
    """Return the threads and children that a `join()`, or the exit of Python, waits for."""
    joined = [other for other in others if other.id in link.thread.awaits]
    found = [_thread(link.process, t, is_awaited=bool(joined)) for t in joined or others]
    # Joining a pool, or exiting, waits for all of its threads and processes in turn.
    if link.wait is Wait.EXITING or "concurrent/futures/" in stack.signature:
        found += [_thread(link.process, t, is_awaited=False) for t in others if t not in joined]
        found += [_child(child, is_awaited=False) for child in children]
    return found


def _task_dependencies(
    link: WaitLink, others: list[Thread], children: list[Process]
) -> list[Dependency]:
    """Return the dependencies of a wait on a child, a future or a pipe."""

    def is_awaited(child: Process) -> bool:
        main = child.main_thread
        if link.wait is Wait.FUTURE:  # Only a pool's worker completes one.
            return has_mark(main.stack, Mark.POOL_PROCESS) and _has_task(main)
        is_command = child.started_at > link.since - JUST_BEFORE_S
        is_command &= not has_mark(main.stack, Mark.POOL_THREAD)
        return link.wait is not Wait.IO and (_has_task(main) or is_command)

    return [
        _thread(link.process, other, is_awaited=link.wait is not Wait.IO and _has_task(other))
        for other in others
        if has_mark(other.stack, Mark.POOL_THREAD)
    ] + [_child(child, is_awaited=is_awaited(child)) for child in children]


def _feeders(link: WaitLink, others: list[Thread]) -> list[Dependency]:
    """Return the threads that may end a wait on a queue or a lock, by their objects and source."""
    awaited, is_queue = _awaited_object(link), link.wait is Wait.QUEUE
    known, possible = [], []
    for other in others:
        own = [f for f in other.stack.frames if not f.location.package] if other.stack else []
        if other.id in link.thread.awaits or any(awaited in f.facts.hands_to for f in own):
            # A lock's holder is not what is stuck here: the line to look at is the one that asks.
            known.append(_thread(link.process, other, is_awaited=is_queue and bool(own)))
        elif _may_feed(link, other, own):
            possible.append(_thread(link.process, other, is_awaited=False))
    return known + possible


def _awaited_object(link: WaitLink) -> int:
    """Return the id of the queue or lock that the user's line waits on, or 0 if it names none."""
    frame = user_frame_of(link.thread.stack)
    return frame.facts.waits_on if frame else 0


def _may_feed(link: WaitLink, other: Thread, own: Sequence[Frame]) -> bool:
    """Return whether a thread that neither holds nor names the awaited object may yet feed it.

    `own` is the frames of the user's code on that thread.
    """
    stack = link.thread.stack
    inside = stack.library_frames if stack else ()
    # The object is then a library's own, and the user's line does not name it.
    is_unnamed = any(f.location.package != STANDARD_LIBRARY for f in inside)
    is_unnamed |= not _awaited_object(link)
    if own:
        return any(not f.facts.knows_function or (is_unnamed and f.facts.hands_to) for f in own)
    # A library's thread may end the wait through a callback, once its task or transfer is done.
    moves_data = max(other.io_at, link.process.traffic_at) >= other.busy_at
    return link.wait is Wait.QUEUE and (
        is_unnamed or moves_data or has_mark(other.stack, Mark.POOL_THREAD)
    )


def _shared_queue_dependencies(
    wait: Wait, stack: Stack, children: list[Process]
) -> list[Dependency]:
    """Return the children as dependencies, if the queue or lock is one of `multiprocessing`."""
    is_queue = wait is Wait.QUEUE
    if "multiprocessing/" in stack.signature.partition("\n")[0] or (
        is_queue and "multiprocessing/queues.py" in stack.signature
    ):
        return [_child(c, is_awaited=is_queue and _has_task(c.main_thread)) for c in children]
    return []


def _polling_dependencies(
    link: WaitLink, others: list[Thread], children: list[Process]
) -> list[Dependency]:
    """Return the dependencies of a sleep or other wait, which may poll for work elsewhere."""
    frame = link.user_frame
    polls = frame is not None and (frame.facts.polls or not frame.facts.knows_function)
    loops = frame is not None and any(b.kind is BlockKind.WHILE for b in frame.facts.blocks)
    recently = link.thread.place_since - JUST_BEFORE_S
    return [_thread(link.process, other, is_awaited=False) for other in others if polls] + [
        _child(child, is_awaited=False)
        for child in children
        if polls or loops or child.started_at > recently or link.wait is Wait.IO
    ]


def _thread(process: Process, thread: Thread, *, is_awaited: bool) -> Dependency:
    return Dependency(process, thread, Role.THREAD, is_awaited)


def _child(child: Process, *, is_awaited: bool) -> Dependency:
    return Dependency(child, child.main_thread, Role.CHILD, is_awaited)


def _has_task(thread: Thread) -> bool:
    return user_frame_of(thread.stack) is not None


def _is_idle_worker(worker: Process) -> bool:
    thread = worker.main_thread
    if thread.is_stopped or thread.state == "D":
        return False
    if thread.stack is None:
        return thread.frozen_since == NEVER and "poll" in thread.wait_channel
    return has_mark(thread.stack, Mark.IDLE_DATA_WORKER)
