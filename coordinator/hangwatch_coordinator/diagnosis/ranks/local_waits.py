"""Tells what a thread waits for, and follows that wait to a worker, a child or another thread."""

from hangwatch_coordinator.catalog.kernel import SENDING_CALLS, kernel_wait
from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.ranks.dependencies import dependencies_of, loads_data
from hangwatch_coordinator.diagnosis.ranks.limits import BURNING_S, MAX_WAIT_DEPTH, POOL_THREADS
from hangwatch_coordinator.diagnosis.ranks.progress import advanced_at, native_work_at
from hangwatch_coordinator.model.assessment import Role, WaitLink
from hangwatch_coordinator.model.evidence import NEVER, Process, Rank, Thread
from hangwatch_coordinator.model.memo import Memo
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Wait

_LOCAL_WAITS = {
    Wait.DATALOADER,
    Wait.STDIN,
    Wait.CHILD,
    Wait.JOIN,
    Wait.FUTURE,
    Wait.QUEUE,
    Wait.LOCK,
    Wait.IO,
}
"""The waits that are no way of waiting for a GPU. A sleep may be one, between two polls."""
_OVERRIDING_STATES = {"T", "t", "D"}
"""A thread that is stopped, or blocked in the kernel, does not wait for what its frames show."""


def wait_of(thread: Thread) -> Wait:
    """Return what a thread waits for: by its known frames, else the kernel, else its line."""
    if thread.state not in _OVERRIDING_STATES and (known := _wait_in_known_frames[thread.stack]):
        return known
    if thread.is_stopped:
        return Wait.STOPPED
    wait = meaning_of(thread.stack).wait
    if _wait_in_known_frames[thread.stack]:
        return wait if wait is Wait.EXITING else Wait.IO
    kernel = kernel_wait(thread)
    if kernel in (Wait.NONE, Wait.FUTEX) and wait is not Wait.NONE:
        return wait
    # A store waits on a socket, and NCCL's blocking wait in short sleeps.
    return (
        wait if (wait, kernel) in ((Wait.SETUP, Wait.IO), (Wait.COLLECTIVE, Wait.SLEEP)) else kernel
    )


@Memo
def _wait_in_known_frames(stack: Stack | None) -> Wait | None:
    meaning = meaning_of(stack)
    return None if meaning.wait is Wait.NONE or meaning.from_line else meaning.wait


def is_burning(rank: Rank, thread: Thread) -> bool:
    """Return whether a thread uses CPU and has not slept for a while."""
    return thread.slept_at < rank.observed_at - BURNING_S < thread.busy_at


def waits_locally(rank: Rank, thread: Thread) -> bool:
    """Return whether a thread waits for something in its own node, which cannot be its GPU."""
    return _shows_local_wait[thread.stack] and not any(
        _may_await_gpu(rank, each) for each in rank.process.threads
    )


@Memo
def _shows_local_wait(stack: Stack | None) -> bool:
    return meaning_of(stack).wait in _LOCAL_WAITS


def _may_await_gpu(rank: Rank, thread: Thread) -> bool:
    """Return whether a thread may wait for a kernel, as one that pins a DataLoader's batch may."""
    innermost = thread.stack.frames[:1] if thread.stack else ()
    return (
        is_burning(rank, thread)
        or meaning_of(thread.stack).wait in (*WAITS_ON_PEERS, Wait.DEVICE)
        or any(frame.function == "pin_memory" for frame in innermost)
    )


def follow(rank: Rank, process: Process, thread: Thread, role: Role = Role.THREAD) -> WaitLink:
    """Return a thread's wait, linked to the threads and children that it leads to."""
    link = _link(rank, process, thread, role)
    _link_dependencies(link, rank, frozenset(), 0, {})
    return link


def shares_barrier_with_children(rank: Rank) -> bool:
    """Return whether the Barrier that a rank waits at is for its children, and not for ranks."""
    return any(meaning_of(c.main_thread.stack).wait is Wait.BARRIER for c in rank.children)


def children_worked_at(rank: Rank) -> float:
    """Return when a rank's children last worked, apart from its DataLoader workers."""
    children = (child for child in rank.children if not loads_data(child))
    return max((max(c.busy_at, c.io_at, c.traffic_at) for c in children), default=NEVER)


def _link(rank: Rank, process: Process, thread: Thread, role: Role) -> WaitLink:
    wait = wait_of(thread)
    return WaitLink(process, thread, wait, _last_own_activity_at(rank, process, thread, wait), role)


def _link_dependencies(
    link: WaitLink,
    rank: Rank,
    seen: frozenset[int],
    depth: int,
    known: dict[tuple[int, int, Role], WaitLink],
) -> None:
    """Set a link's `next`, and bring its `since` up to the last work that it may depend on.

    `known` holds the links made so far: the threads of a pool may all depend on one another, so
    the paths are too many to walk.
    """
    if link.wait is Wait.STOPPED or depth >= MAX_WAIT_DEPTH:
        return
    seen |= {link.thread.id}
    dependencies = [each for each in dependencies_of(rank, link) if each.thread.id not in seen]
    if len(dependencies) > POOL_THREADS:
        seen |= {each.thread.id for each in dependencies}
    awaited = []
    for process, thread, role, is_awaited in dependencies:
        other = known.get(key := (id(thread), depth, role))
        if other is None:
            other = known[key] = _link(rank, process, thread, role)
            _link_dependencies(other, rank, seen, depth + 1, known)
        # Being seen for the first time is not movement, so only its work counts for a bystander.
        link.since = max(link.since, other.since if is_awaited else _worked_at(other))
        if is_awaited:
            awaited.append(other)
    if awaited:
        link.next = max(awaited, key=_relevance_to_report)


def _worked_at(link: WaitLink) -> float:
    """Return when a link's thread, or anything that it depends on, last worked."""
    process, thread = link.process, link.thread
    own = max(thread.busy_at, thread.io_at, min(process.traffic_at, thread.ran_at))
    if thread.stack is None:
        own = max(own, process.busy_at, process.io_at, process.traffic_at)
    return max(own, link.since) if link.since > thread.place_since else own


def _last_own_activity_at(rank: Rank, process: Process, thread: Thread, wait: Wait) -> float:
    """Return when the thread itself last worked or moved, as far as that bears on its wait."""
    since = max(thread.place_since, thread.busy_at, thread.io_at)
    if wait is Wait.STOPPED:
        return max(since, thread.ran_at)
    if thread is process.main_thread:
        since = max(since, advanced_at(process))
    if thread.stack is None:
        return max(since, process.busy_at, process.io_at, process.traffic_at)
    if thread.state == "D":  # Slow storage wakes it again and again; dead storage does not.
        since = max(since, thread.ran_at)
    if wait in (Wait.FUTEX, Wait.NONE, Wait.IO):  # A native thread pool may do its work.
        since = max(since, native_work_at(rank, process))
    if wait in (Wait.FUTEX, Wait.NONE) and len(process.threads) == 1:
        since = max(since, process.io_at, process.traffic_at)
    # A send into a full buffer moves data for a long time without waking its thread.
    sends = wait is Wait.IO and thread.system_call in SENDING_CALLS
    return max(since, process.traffic_at if sends else min(process.traffic_at, thread.ran_at))


def _relevance_to_report(link: WaitLink) -> tuple[bool, bool, float]:
    """Return a key by which the report follows the most telling of several awaited threads."""
    end = link.chain[-1]
    is_in_kernel = end.wait is Wait.STOPPED or end.thread.state == "D"
    return is_in_kernel, end.user_frame is not None, -link.since
