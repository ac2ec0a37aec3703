"""Assesses one rank from its own readings: its exit, its stack, the kernel's view and its GPU."""

from functools import lru_cache

from hangwatch_coordinator.catalog import stall_causes
from hangwatch_coordinator.catalog.kernel import kernel_wait
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import ENTRY_FUNCTIONS, has_mark
from hangwatch_coordinator.diagnosis.ranks.gpu_faults import has_failed
from hangwatch_coordinator.diagnosis.ranks.limits import (
    BURNING_S,
    COUNTED_STILL_S,
    FRESH_S,
    STILL_S,
)
from hangwatch_coordinator.diagnosis.ranks.local_waits import (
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
)
from hangwatch_coordinator.diagnosis.ranks.training_thread import autograd_thread_of
from hangwatch_coordinator.model.advice import StallCause
from hangwatch_coordinator.model.assessment import Assessment, Detail, StepKey, WaitLink
from hangwatch_coordinator.model.evidence import NEVER, Gpu, GpuActivity, Job, Rank, Thread
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Activity, Wait

_WAITS_THAT_INHERIT_CAUSE = (Wait.JOIN, Wait.FUTURE, Wait.QUEUE)
"""The waits whose cause is whatever the awaited thread waits for."""
# Before Python 3.12, looking a member up is slow, and these are needed for every rank.
_WORKING, _WAITING, _GPU_SPINS = Activity.WORKING, Activity.WAITING, Detail.GPU_SPINS
_BARRIER, _BACKWARD, _STOPPED = Wait.BARRIER, Wait.BACKWARD, Wait.STOPPED
_IDLE_GPU, _SPINNING_GPU, _LOST_GPU = GpuActivity.IDLE, GpuActivity.SPINNING, GpuActivity.LOST


_Indication = tuple[Activity, float, float, StallCause | None, Detail | None, WaitLink | None]
"""What a rank's readings say, as fields of its `Assessment`. A class is slower to build."""


def _indicate(
    activity: Activity,
    since: float,
    until: float,
    blocked_by: StallCause | None = None,
    detail: Detail | None = None,
    link: WaitLink | None = None,
) -> _Indication:
    return activity, since, until, blocked_by, detail, link


class RankAssessor:
    """Assesses the ranks of one job, each by its own readings alone.

    The code for a rank whose GPU spins avoids `max`, which is slower than comparing.
    """

    def __init__(self, job: Job, step_key: StepKey | None) -> None:
        self._step_key, self._resumed_at = step_key, job.resumed_at
        # Dumps may be of a few ranks only, so even a single one is taken to have peers.
        self._has_peers = job.world_size > 1 or job.is_snapshot
        self._is_suspended = job.is_suspended
        self._has_open_hang = job.has_open_hang

    def assess(self, rank: Rank, thread: Thread) -> Assessment:
        """Return a rank's assessment by its readings alone. `thread` is the one that trains."""
        seen_at, stack, step = rank.observed_at, thread.stack, step_of(rank, self._step_key)
        since = progressed_at(rank, thread, step)
        if since < self._resumed_at:
            since = self._resumed_at
        still_s = COUNTED_STILL_S if rank.call_counts else STILL_S
        if rank.exit is not None:
            shown = _indicate(Activity.GONE, rank.exit.at, seen_at)
        elif rank.silent:
            shown = _indicate(Activity.UNKNOWN, seen_at, seen_at, stall_causes.NODE_LOST)
        elif self._is_suspended:  # Its pause does not count, and it does not work either.
            shown = _indicate(Activity.BLOCKED, seen_at, seen_at, stall_causes.STOPPED)
        elif seen_at - since < still_s:
            shown = _indicate(_WORKING, seen_at, seen_at)
        else:
            if stack is None or not is_fresh(thread, seen_at):
                shown = _by_kernel_and_gpu(rank, thread, since)
            else:
                stack, shown = self._by_fresh_stack(rank, thread, stack, since)
            activity, since, until, _, _, link = shown
            if until - since < (still_s if activity is _WAITING else STILL_S):
                shown = _indicate(_WORKING, since, until, link=link)
        activity, since, until, cause, detail, link = shown
        fields = rank, thread, stack, step, activity, since, until, cause, detail, link, None
        return tuple.__new__(Assessment, fields)  # Its constructor would take twice as long.

    def _by_fresh_stack(
        self, rank: Rank, thread: Thread, stack: Stack, since: float
    ) -> tuple[Stack, _Indication]:
        """Return the stack to show, and what it indicates along with the kernel and the GPU.

        `since` is when the rank last made progress.
        """
        wait, acting, until = wait_of(thread), thread, thread.confirmed_at
        if wait is _BARRIER and self._has_peers and not shares_barrier_with_children(rank):
            wait, since = Wait.COLLECTIVE, max(since, children_worked_at(rank))
        elif wait is _BACKWARD and (hook := autograd_thread_of(rank)) and hook.stack:
            stack, acting = _joined(hook.stack, stack), hook
            wait, since = wait_of(hook), max(since, thread.frozen_since)
        gpu, traffic_at = _worst_gpu(rank), rank.process.traffic_at
        if gpu and wait is not _STOPPED:
            # The ports are the node's. Their traffic is a rank's own only through its GPU.
            if rank.fabric_at > traffic_at and gpu.activity is not _IDLE_GPU:
                traffic_at = rank.fabric_at
            frozen_since = acting.frozen_since if acting.frozen_since > since else since
            if acting.io_at > frozen_since:
                frozen_since = acting.io_at
            if by_gpu := self._by_gpu(rank, thread, gpu, frozen_since, traffic_at):
                return stack, by_gpu
        if wait in WAITS_ON_PEERS and self._has_peers:
            detail, moved_at = self._wait_on_peers(rank, acting, wait, traffic_at)
            return stack, _indicate(_WAITING, max(since, moved_at), until, None, detail)
        if wait is not _STOPPED and has_mark(acting.stack, Mark.AWAITS_REMOTE_WORK):
            return stack, _indicate(_WORKING, rank.observed_at, until)
        link = follow(rank, rank.process, acting)
        return stack, self._by_local_wait(rank, link, max(since, link.since), until, traffic_at)

    def _by_gpu(
        self, rank: Rank, thread: Thread, gpu: Gpu, frozen_since: float, traffic_at: float
    ) -> _Indication | None:
        """Return a block if the GPU has failed, a wait if it spins, or None if it shows nothing.

        A rank that uses CPU on a GPU that gives no reading is unknown.
        """
        activity, until = gpu.activity, thread.confirmed_at
        if has_failed(gpu, frozen_since):
            return _indicate(Activity.BLOCKED, frozen_since, until, stall_causes.GPU)
        if waits_locally(rank, thread):
            return None
        if activity is _SPINNING_GPU:
            since = gpu.activity_since if gpu.activity_since > frozen_since else frozen_since
            if traffic_at > since:
                since = traffic_at
            if self._has_peers:
                return _indicate(_WAITING, since, until, None, _GPU_SPINS)
            return _indicate(Activity.BLOCKED, since, until, stall_causes.GPU)
        if _burns_on_unread_gpu(rank, gpu):
            since = max(frozen_since, traffic_at)
            return _indicate(Activity.UNKNOWN, since, until, None, Detail.GPU_UNREAD)
        return None

    def _wait_on_peers(
        self, rank: Rank, thread: Thread, wait: Wait, traffic_at: float
    ) -> tuple[Detail | None, float]:
        """Return the sort of wait that a communication call is, and when it last showed life."""
        frozen_since = max(thread.frozen_since, thread.io_at)
        if wait is Wait.SETUP:
            # NCCL spins while it makes a communicator, so there the use of a core is no work.
            unmoved_since = frozen_since if is_burning(rank, thread) else thread.place_since
            polls = has_mark(thread.stack, Mark.POLLS_STORE)
            return Detail.IN_SETUP, unmoved_since if polls else max(unmoved_since, traffic_at)
        if is_burning(rank, thread) and wait is not _BACKWARD:
            # MPI spins, and so does NCCL while it sets up a communicator with the GPU idle.
            return Detail.IN_SETUP, max(frozen_since, thread.slept_at, traffic_at)
        if has_mark(thread.stack, Mark.POLLING_CALL):
            return None, max(frozen_since, thread.busy_at)
        if rank.gpus and kernel_wait(thread) in (Wait.SLEEP, Wait.IO):
            return Detail.IN_SETUP, max(frozen_since, traffic_at)
        if rank.collective_at > NEVER and not (rank.gpus or has_call_in_flight(rank)):
            traffic_at = NEVER  # gloo's own traffic counts as native work; the rest is not its.
        native_at = native_work_at(rank, rank.process)
        if wait is _BACKWARD:  # It runs on a native thread, which looks like NCCL's proxy.
            native_at = rank.process.native_busy_at
        return None, max(frozen_since, self._woke_at(rank, thread), traffic_at, native_at)

    def _woke_at(self, rank: Rank, thread: Thread) -> float:
        """Return when a thread that sleeps in a call last woke because that call was over.

        gloo does not wake its caller sooner, but a signal such as Ctrl-C does. So a mere wake-up
        does not end a reported hang, nor a collective that the record shows unfinished.
        """
        if kernel_wait(thread) is Wait.SLEEP:
            return NEVER
        record = rank.record
        is_in_call = record and any(not record.history[at].is_p2p for at in record.unfinished)
        return thread.busy_at if self._has_open_hang or is_in_call else thread.ran_at

    def _by_local_wait(
        self, rank: Rank, link: WaitLink, since: float, until: float, traffic_at: float
    ) -> _Indication:
        """Return what a wait inside the rank indicates: a block, unless it leads on to peers."""
        end = link.chain[-1]
        leads_to_peers = link.next and end.wait in WAITS_ON_PEERS and self._has_peers
        if leads_to_peers and link.wait is not Wait.DATALOADER:
            # Only a join or a future is sure to wait for that thread and nothing else.
            is_direct = end is link.next and end.process is rank.process
            is_sure = (
                is_direct and link.wait in (Wait.JOIN, Wait.FUTURE) and end.wait is Wait.COLLECTIVE
            )
            since = max(since, end.thread.ran_at, traffic_at)
            detail = None if is_sure else Detail.IN_SETUP
            return _indicate(_WAITING, since, until, None, detail, link)
        is_exiting = (
            link.wait is not _STOPPED
            and link.thread is rank.process.main_thread
            and rank.snapshot is None  # A pasted stack may just have lost its last line.
            and (rank.uncaught or has_left_program(rank))
        )
        cause = stall_causes.EXITING if is_exiting else _cause_of(link)
        return _indicate(Activity.BLOCKED, since, until, cause, None, link)


def is_fresh(thread: Thread, now: float) -> bool:
    """Return whether a thread's stack was confirmed recently enough to describe the present."""
    return thread.confirmed_at > now - FRESH_S


def has_left_program(rank: Rank) -> bool:
    """Return whether a rank's main thread runs an exit handler, which has no module beneath it."""
    stack = rank.process.main_thread.stack
    calls = stack.frames if stack else ()
    return bool(calls) and not any(frame.function in ENTRY_FUNCTIONS for frame in reversed(calls))


def _by_kernel_and_gpu(rank: Rank, thread: Thread, since: float) -> _Indication:
    """Return what the kernel and the GPU indicate, for a rank whose stack is missing or old."""
    process, gpu, until = rank.process, _worst_gpu(rank), rank.observed_at
    is_old = thread.stack is not None and not process.stack_error
    if is_old:
        since = max(since, thread.frozen_since)
    if gpu and gpu.activity in (_LOST_GPU, _SPINNING_GPU):
        since = max(since, gpu.activity_since, process.traffic_at, rank.fabric_at)
        if has_failed(gpu, since):
            return _indicate(Activity.BLOCKED, since, until, stall_causes.GPU)
        return _indicate(Activity.UNKNOWN, since, until, detail=_GPU_SPINS)
    if thread.is_stopped or thread.state == "D":
        cause = stall_causes.STOPPED if thread.is_stopped else stall_causes.DISK
        return _indicate(Activity.BLOCKED, max(since, thread.ran_at), until, cause)
    if not (is_old or process.stack_error):  # Its first dump is still to come.
        return _indicate(_WORKING, until, until)
    family = (process, *rank.children)
    worked_at = max(max(p.busy_at, p.io_at, p.traffic_at, p.started_at) for p in family)
    # A thread that sleeps on a futex and wakes has got what it waited for.
    woke_at = thread.ran_at if kernel_wait(thread) in (Wait.FUTEX, Wait.NONE) else NEVER
    since = max(since, worked_at, thread.busy_at, woke_at)
    if gpu and has_failed(gpu, since):
        return _indicate(Activity.BLOCKED, since, until, stall_causes.GPU)
    detail = Detail.OLD_STACK if is_old else Detail.UNREADABLE
    return _indicate(Activity.UNKNOWN, since, until, detail=detail)


def _worst_gpu(rank: Rank) -> Gpu | None:
    """Return a rank's GPU that is lost, or else one that spins, or else its first."""
    gpus = rank.gpus
    if len(gpus) < 2:
        return gpus[0] if gpus else None
    return max(gpus, key=lambda g: (g.activity is _LOST_GPU, g.activity is _SPINNING_GPU))


def _burns_on_unread_gpu(rank: Rank, gpu: Gpu) -> bool:
    is_unread = gpu.activity is GpuActivity.NO_READING
    return is_unread and rank.process.busy_at > rank.observed_at - BURNING_S


def _cause_of(link: WaitLink) -> StallCause:
    """Return the cause of a stall in this wait, which may be that of the thread that it awaits."""
    if link.next is None or link.wait not in _WAITS_THAT_INHERIT_CAUSE:
        return stall_causes.stall_cause_of(link.thread, link.wait)
    return _cause_of(link.next) if link.next.process is link.process else stall_causes.CHILD


@lru_cache(maxsize=256)
def _joined(inner: Stack, outer: Stack) -> Stack:
    """Return both stacks as one. Ranks get the same object, and so share what is cached on it."""
    return Stack(inner.frames + outer.frames)
