"""Can this rank still move? Each one is working, waiting, blocked, gone or unknown."""

from functools import lru_cache

from hangwatch_coordinator.catalog import stall_causes
from hangwatch_coordinator.catalog.kernel import kernel_wait
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import ENTRY_FUNCTIONS, has_mark
from hangwatch_coordinator.catalog.xids import is_fatal
from hangwatch_coordinator.diagnosis.ranks.local_waits import (
    BURNING_S,
    children_worked_at,
    follow,
    is_burning,
    shares_barrier_with_children,
    wait_of,
    waits_locally,
)
from hangwatch_coordinator.diagnosis.ranks.progress import (
    has_call_in_flight,
    native_work_at,
    progressed_at,
    step_of,
    trained_at,
)
from hangwatch_coordinator.diagnosis.ranks.training_thread import (
    choose_threads,
    unseen_thread_called_at,
)
from hangwatch_coordinator.model.advice import StallCause
from hangwatch_coordinator.model.assessment import Assessment, Detail, StepKey, WaitLink
from hangwatch_coordinator.model.evidence import NEVER, Gpu, GpuActivity, Job, Rank, Thread
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Activity, Wait

STILL_S = 1.5
"""A rank counts as working until it has been seen unmoved for this long."""
_COUNTED_STILL_S = 0.6
"""The same for one that waits for its peers, and whose probe counts its calls."""
_FRESH_S = 15.0
"""A stack that was last confirmed longer ago than this says nothing of the present."""
_XID_BEFORE_S = 120.0
"""A fatal Xid explains a pause that began up to this long after it."""
_PASSED_ON = (Wait.JOIN, Wait.FUTURE, Wait.QUEUE)
"""Waits that are only as bad as what the awaited thread waits for."""


def assess_ranks(job: Job, step_key: StepKey | None) -> list[Assessment]:
    # Dumps may be of a few ranks only, so even a single one is taken to have peers.
    has_peers = job.world_size > 1 or job.is_snapshot
    threads = choose_threads(job.ranks)
    assessments = [
        _assess(rank, threads.get(rank.rank), step_key, job.resumed_at, has_peers)
        for rank in job.ranks
    ]
    if not any(a.activity is Activity.WAITING for a in assessments):
        for each in assessments:
            if each.activity is Activity.BLOCKED:
                _count_unseen_calls(each)
    # Ranks that wait in an exit handler are done with training too, and may wait for a last save.
    if any(a.activity is Activity.WAITING and not _has_left_program(a.rank) for a in assessments):
        for each in assessments:
            if each.activity is Activity.WORKING and each.link:
                _block_if_exiting(each, each.link)
    # Samples of ranks that all spin may agree by chance. One that sleeps proves the standstill.
    if any(a.activity is Activity.WAITING and a.detail is None for a in assessments):
        for each in assessments:
            if each.detail is Detail.IN_SETUP and has_mark(each.stack, Mark.POLLING_CALL):
                each.detail = None
    return assessments


def _assess(
    rank: Rank, thread: Thread | None, step_key: StepKey | None, resumed_at: float, has_peers: bool
) -> Assessment:
    process, seen_at, step = rank.process, rank.observed_at, step_of(rank, step_key)
    thread = thread or process.main_thread
    result = Assessment(rank, thread, Activity.WORKING, seen_at, seen_at, thread.stack, step)
    if rank.exit is not None:
        result.activity, result.since = Activity.GONE, rank.exit.at
        return result
    if rank.silent:
        result.activity, result.blocked_by = Activity.UNKNOWN, stall_causes.NODE_LOST
        return result
    since = max(resumed_at, progressed_at(rank, thread, step))
    still_s = _COUNTED_STILL_S if rank.call_counts else STILL_S
    if seen_at - since < still_s:
        return result
    gpu, is_fresh = _worst_gpu(rank), thread.confirmed_at > seen_at - _FRESH_S
    if thread.stack is None or (process.stack_error and not is_fresh):
        _assess_without_stack(result, gpu, since)
    elif is_fresh:
        result.until = thread.confirmed_at
        _assess_by_stack(result, gpu, since, has_peers)
    if result.until - result.since < (still_s if result.activity is Activity.WAITING else STILL_S):
        result.activity, result.blocked_by, result.detail = Activity.WORKING, None, None
    return result


def _worst_gpu(rank: Rank) -> Gpu | None:
    if len(rank.gpus) < 2:
        return next(iter(rank.gpus), None)
    return max(
        rank.gpus,
        key=lambda g: (g.activity is GpuActivity.LOST, g.activity is GpuActivity.SPINNING),
    )


def _block(result: Assessment, cause: StallCause, since: float) -> None:
    result.activity, result.blocked_by, result.since = Activity.BLOCKED, cause, since


def _set(result: Assessment, activity: Activity, detail: Detail | None, *moved_at: float) -> None:
    result.activity, result.detail, result.since = activity, detail, max(moved_at)


def _assess_by_stack(result: Assessment, gpu: Gpu | None, since: float, has_peers: bool) -> None:
    rank, thread = result.rank, result.thread
    wait = wait_of(thread)
    if wait is Wait.BARRIER and has_peers and not shares_barrier_with_children(rank):
        wait, since = Wait.COLLECTIVE, max(since, children_worked_at(rank))
    if wait is Wait.BACKWARD and (hook := _autograd_thread(rank)):
        assert hook.stack is not None and thread.stack is not None
        result.stack = _joined(hook.stack, thread.stack)
        thread, wait, since = hook, wait_of(hook), max(since, thread.frozen_since)
    # The ports are the node's. Their traffic is a rank's own only through a kernel on its GPU.
    may_transfer = gpu is not None and gpu.activity is not GpuActivity.IDLE
    wire_at = max(rank.process.traffic_at, rank.fabric_at if may_transfer else NEVER)
    frozen_since = max(since, thread.frozen_since, thread.io_at)
    if gpu and wait is not Wait.STOPPED:
        _assess_by_gpu(result, gpu, frozen_since, wire_at, has_peers)
    if result.activity is not Activity.WORKING:
        return
    if wait in WAITS_ON_PEERS and has_peers:
        _assess_wait_on_peers(result, thread, wait, since, wire_at)
    elif wait is Wait.STOPPED or not has_mark(thread.stack, Mark.AWAITS_REMOTE_WORK):
        _assess_local_wait(result, follow(rank, rank.process, thread), since, wire_at, has_peers)


def _assess_by_gpu(
    result: Assessment, gpu: Gpu, frozen_since: float, wire_at: float, has_peers: bool
) -> None:
    """Leaves the rank as working if its GPU does not decide."""
    rank = result.rank
    if gpu.activity is GpuActivity.LOST or _has_fatal_xid(gpu, frozen_since):
        _block(result, stall_causes.GPU, frozen_since)
    elif waits_locally(rank, result.thread):
        return
    elif gpu.activity is GpuActivity.SPINNING:
        since = max(frozen_since, gpu.activity_since, wire_at)
        if has_peers:
            _set(result, Activity.WAITING, Detail.GPU_SPINS, since)
        else:
            _block(result, stall_causes.GPU, since)
    elif (
        gpu.activity is GpuActivity.NO_READING
        and rank.process.busy_at > rank.observed_at - BURNING_S
    ):
        _set(result, Activity.UNKNOWN, Detail.GPU_UNREAD, frozen_since, wire_at)


def _assess_wait_on_peers(
    result: Assessment, thread: Thread, wait: Wait, since: float, wire_at: float
) -> None:
    rank, waiting = result.rank, Activity.WAITING
    frozen_since = max(since, thread.frozen_since, thread.io_at)
    if wait is Wait.SETUP:
        # NCCL spins while it makes a communicator, so there the use of a core is no work.
        unmoved_since = frozen_since if is_burning(rank, thread) else thread.place_since
        _set(result, waiting, Detail.IN_SETUP, since, unmoved_since, wire_at)
    elif is_burning(rank, thread) and wait is not Wait.BACKWARD:
        # MPI spins, and so does NCCL while it sets up a communicator with the GPU idle.
        _set(result, waiting, Detail.IN_SETUP, frozen_since, thread.slept_at, wire_at)
    elif has_mark(thread.stack, Mark.POLLING_CALL):
        _set(result, waiting, None, frozen_since, thread.busy_at)
    elif rank.gpus and kernel_wait(thread) in (Wait.SLEEP, Wait.IO):
        _set(result, waiting, Detail.IN_SETUP, frozen_since, wire_at)
    else:
        # gloo does not wake its caller until the call is over, so any wake-up is progress.
        woke_at = NEVER if kernel_wait(thread) is Wait.SLEEP else thread.ran_at
        if rank.collective_at > NEVER and not (rank.gpus or has_call_in_flight(rank)):
            wire_at = NEVER  # gloo's own traffic counts as native work; the rest is not its.
        native_at = native_work_at(rank, rank.process)
        if wait is Wait.BACKWARD:  # It runs on a native thread, which looks like NCCL's proxy.
            native_at = rank.process.native_busy_at
        _set(result, waiting, None, frozen_since, woke_at, wire_at, native_at)


def _assess_local_wait(
    result: Assessment, link: WaitLink, since: float, wire_at: float, has_peers: bool
) -> None:
    rank, end = result.rank, link.chain[-1]
    result.link, since = link, max(since, link.since)
    if link.next and end.wait in WAITS_ON_PEERS and has_peers and link.wait is not Wait.DATALOADER:
        # Only a join or a future is sure to wait for that thread and nothing else.
        is_direct = end is link.next and end.process is rank.process
        is_sure = (
            is_direct and link.wait in (Wait.JOIN, Wait.FUTURE) and end.wait is Wait.COLLECTIVE
        )
        detail = None if is_sure else Detail.IN_SETUP
        _set(result, Activity.WAITING, detail, since, end.thread.ran_at, wire_at)
    elif (
        link.wait is not Wait.STOPPED
        and link.thread is rank.process.main_thread
        and (rank.uncaught or _has_left_program(rank))
    ):
        _block(result, stall_causes.EXITING, since)
    else:
        _block(result, _cause_of(link), since)


def _assess_without_stack(result: Assessment, gpu: Gpu | None, since: float) -> None:
    """/proc and the GPU are all there is."""
    rank, process, thread = result.rank, result.rank.process, result.thread
    if gpu and gpu.activity in (GpuActivity.LOST, GpuActivity.SPINNING):
        since = max(since, gpu.activity_since, process.traffic_at, rank.fabric_at)
        if gpu.activity is GpuActivity.LOST:
            _block(result, stall_causes.GPU, since)
        else:
            _set(result, Activity.UNKNOWN, Detail.GPU_SPINS, since)
    elif thread.is_stopped or thread.state == "D":
        cause = stall_causes.STOPPED if thread.is_stopped else stall_causes.DISK
        _block(result, cause, max(since, thread.ran_at))
    elif process.stack_error:  # Or else its first dump is still to come.
        family = (process, *rank.children)
        worked_at = max(max(p.busy_at, p.io_at, p.traffic_at, p.started_at) for p in family)
        # A thread that sleeps on a futex and wakes has got what it waited for.
        woke_at = thread.ran_at if kernel_wait(thread) in (Wait.FUTEX, Wait.NONE) else NEVER
        _set(result, Activity.UNKNOWN, Detail.UNREADABLE, since, worked_at, thread.busy_at, woke_at)


def _count_unseen_calls(result: Assessment) -> None:
    """For when no rank waits for this one, so that its idle main thread holds nothing up."""
    result.since = max(result.since, unseen_thread_called_at(result.rank, result.thread))
    if result.until - result.since < STILL_S:
        result.activity, result.blocked_by = Activity.WORKING, None


def _block_if_exiting(result: Assessment, link: WaitLink) -> None:
    """For when others wait: a rank whose main thread has left the training will not come back to
    them, however busy its other threads are.
    """
    left_at = link.thread.frozen_since
    trains_elsewhere = trained_at(result.rank) > left_at + STILL_S
    if link.wait is Wait.EXITING and not trains_elsewhere and result.until - left_at >= STILL_S:
        _block(result, stall_causes.EXITING, left_at)


def _has_left_program(rank: Rank) -> bool:
    """Exit handlers and finalizers run with no module beneath them."""
    stack = rank.process.main_thread.stack
    calls = stack.frames if stack else ()
    return bool(calls) and not any(frame.function in ENTRY_FUNCTIONS for frame in calls)


def _cause_of(link: WaitLink) -> StallCause:
    if link.next is None or link.wait not in _PASSED_ON:
        return stall_causes.stall_cause_of(link.thread, link.wait)
    return _cause_of(link.next) if link.next.process is link.process else stall_causes.CHILD


def _has_fatal_xid(gpu: Gpu, since: float) -> bool:
    return any(is_fatal(xid.code) and xid.at > since - _XID_BEFORE_S for xid in gpu.xids)


@lru_cache(maxsize=256)
def _joined(inner: Stack, outer: Stack) -> Stack:
    """One for all ranks, so that they share what is cached about it."""
    return Stack(inner.frames + outer.frames)


def _autograd_thread(rank: Rank) -> Thread | None:
    """On a GPU, backward runs its Python hooks on a native thread of its own."""
    for thread in rank.process.threads[1:]:
        stack = thread.stack
        if stack and stack.is_called_from_native_code and not has_mark(stack, Mark.TASK):
            return thread
    return None
