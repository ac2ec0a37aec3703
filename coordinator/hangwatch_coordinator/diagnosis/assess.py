"""Can this rank still move? Each one is working, waiting, blocked, gone or unknown."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from hangwatch_coordinator.diagnosis import frames
from hangwatch_coordinator.diagnosis.frames import Wait
from hangwatch_coordinator.diagnosis.steps import StepKey, advanced_at, step_of, trained_at
from hangwatch_coordinator.diagnosis.waits import Link, follow, kernel_wait, wait_of
from hangwatch_coordinator.diagnosis.xids import is_fatal
from hangwatch_coordinator.evidence import NEVER, Counter, Gpu, Rank, Thread
from hangwatch_coordinator.stacks import Stack

Activity = Literal["working", "waiting", "blocked", "gone", "unknown"]

STILL_S = 1.5
"""A rank counts as working until it has been seen unmoved for this long."""
_FRESH_S = 15.0
_BURNING_S = 2.5
_XID_BEFORE_S = 120.0
_ON_PEERS = ("collective", "backward", "setup")
_ENTRIES = ("<module>", "_run_module_as_main", "_bootstrap")
_CAUSES: dict[Wait, str] = {
    "dataloader": "dataloader", "child": "child", "join": "lock", "future": "lock",
    "queue": "lock", "lock": "lock", "file_lock": "lock", "futex": "lock", "sleep": "sleep",
    "barrier": "child",
    "io": "io", "stdin": "stdin", "exiting": "exiting", "stopped": "stopped",
}  # fmt: skip


@dataclass(slots=True)
class Assessment:
    rank: Rank
    activity: Activity
    since: float
    until: float
    """It was seen unmoved from `since` to `until`."""
    stack: Stack | None
    step: Counter | None
    cause: str = ""
    """Of being blocked or unknown. For a waiting rank: `setup`, `spinning` or empty."""
    link: Link | None = None

    @property
    def call(self) -> str:
        return frames.read(self.stack).call if self.stack else "an unknown place"


def assess(rank: Rank, step_key: StepKey | None, *, has_peers: bool) -> Assessment:
    process = rank.process
    thread = process.threads[0]
    step = step_of(rank, step_key)
    if rank.exit is not None:
        return Assessment(rank, "gone", rank.exit.at, rank.observed_at, thread.stack, step)
    if rank.silent:
        return Assessment(
            rank, "unknown", rank.observed_at, rank.observed_at, thread.stack, step, "node_lost"
        )
    result = Assessment(rank, "working", rank.observed_at, rank.observed_at, thread.stack, step)
    since = max(advanced_at(process, step), min(rank.collective_at, thread.ran_at))
    gpu = None
    for candidate in rank.gpus:
        since = max(since, candidate.active_at)
        if gpu is None or candidate.picture in ("lost", "spinning"):
            gpu = candidate if gpu is None or gpu.picture != "lost" else gpu
    if rank.observed_at - since < STILL_S:
        return result
    readable = thread.stack is not None and (
        thread.confirmed_at > rank.observed_at - _FRESH_S or not process.stack_error
    )
    if not readable:
        _assess_unread(result, thread, gpu, since)
    elif thread.confirmed_at > rank.observed_at - _FRESH_S:
        result.until = thread.confirmed_at
        _assess_read(result, thread, gpu, since, has_peers)
    if result.until - result.since < STILL_S:
        result.activity, result.cause = "working", ""
    return result


def _assess_read(
    result: Assessment, thread: Thread, gpu: Gpu | None, since: float, has_peers: bool
) -> None:
    rank, process = result.rank, result.rank.process
    wait = wait_of(thread)
    if wait == "barrier" and not rank.workers:
        wait = "collective"
    if wait == "backward" and len(process.threads) > 1 and (hook := _autograd_thread(rank)):
        assert hook.stack is not None and thread.stack is not None
        result.stack = _joined(hook.stack, thread.stack)
        thread, wait, since = hook, wait_of(hook), max(since, thread.frozen_since)
    wire_at = max(process.traffic_at, rank.fabric_at if gpu else NEVER)
    frozen_since = max(since, thread.frozen_since, thread.io_at)
    if gpu is not None and wait != "stopped":
        if gpu.picture == "lost" or (gpu.xids and _has_fatal_xid(gpu, frozen_since)):
            result.activity, result.cause, result.since = "blocked", "gpu", frozen_since
            return
        if gpu.picture == "spinning":
            result.activity, result.cause = (
                ("waiting", "spinning") if has_peers else ("blocked", "gpu")
            )
            result.since = max(frozen_since, gpu.picture_since, wire_at)
            return
        if gpu.picture == "no_reading" and process.busy_at > rank.observed_at - _BURNING_S:
            result.activity, result.cause = "unknown", "gpu_unread"
            result.since = max(frozen_since, wire_at)
            return
    if wait in _ON_PEERS and has_peers:
        result.activity = "waiting"
        burning = thread.slept_at < rank.observed_at - _BURNING_S < thread.busy_at
        if wait == "setup":
            result.cause, result.since = "setup", max(since, thread.place_since, wire_at)
        elif burning and wait != "backward":
            # MPI spins, and so does NCCL while it sets up a communicator with the GPU idle.
            result.cause, result.since = "setup", max(frozen_since, thread.slept_at, wire_at)
        elif gpu is not None and kernel_wait(thread) in ("sleep", "io"):
            result.cause, result.since = "setup", max(frozen_since, wire_at)
        else:
            # gloo does not wake its caller until the call is over, so any wake-up is progress.
            woke_at = NEVER if kernel_wait(thread) == "sleep" else thread.ran_at
            if rank.collective_at > NEVER and gpu is None:
                wire_at = NEVER  # gloo's own traffic counts as native work; the rest is not its.
            result.since = max(frozen_since, woke_at, wire_at, process.native_busy_at)
        return
    link = follow(rank, process, thread)
    result.since, result.link = max(since, link.since), link
    end = link.chain[-1]
    if link.next and end.wait in _ON_PEERS and has_peers and wait != "dataloader":
        # Only a join or a future is sure to wait for that thread and nothing else.
        direct = end is link.next and end.process is process and wait in ("join", "future")
        result.activity = "waiting"
        result.cause = "" if direct and end.wait == "collective" else "setup"
        result.since = max(result.since, end.thread.ran_at, wire_at)
        return
    result.activity, result.cause = "blocked", _cause_of(link)
    has_raised = rank.failure is not None and rank.failure.uncaught
    if (has_raised or _has_left_program(process.threads[0])) and wait != "stopped":
        result.cause = "exiting"


def as_deserter(assessment: Assessment) -> Assessment:
    """For when others wait: a rank whose main thread has left the training will not come back to
    them, however busy its other threads are.
    """
    rank, link = assessment.rank, assessment.link
    if link is None or link.wait != "exiting":
        return assessment
    left_at = link.thread.frozen_since
    if trained_at(rank) > left_at + STILL_S or assessment.until - left_at < STILL_S:
        return assessment  # It trains on another thread.
    return replace(assessment, activity="blocked", cause="exiting", since=left_at)


def _has_left_program(main: Thread) -> bool:
    """Exit handlers and finalizers run with no module beneath them."""
    calls = main.stack.frames if main.stack else ()
    return bool(calls) and not any(frame.function in _ENTRIES for frame in calls)


def _cause_of(link: Link) -> str:
    """Waiting for a thread is only as bad as what that thread waits for."""
    if link.next is None or link.wait not in ("join", "future", "queue"):
        return _CAUSES.get(link.wait, "unknown")
    return _cause_of(link.next) if link.next.process is link.process else "child"


def _assess_unread(result: Assessment, thread: Thread, gpu: Gpu | None, since: float) -> None:
    """With no stack, /proc and the GPU are all there is."""
    rank, process = result.rank, result.rank.process
    if gpu is not None and gpu.picture in ("lost", "spinning"):
        result.activity, result.cause = (
            ("blocked", "gpu") if gpu.picture == "lost" else ("unknown", "spinning")
        )
        result.since = max(since, gpu.picture_since, process.traffic_at, rank.fabric_at)
        return
    if thread.state in ("T", "t", "D"):
        result.activity, result.cause = "blocked", "io" if thread.state == "D" else "stopped"
        result.since = max(since, thread.ran_at)
        return
    if not process.stack_error:  # Its first dump is still to come.
        return
    family = (process, *rank.children)
    worked_at = max(max(p.busy_at, p.io_at, p.traffic_at, p.started_at) for p in family)
    # A thread that sleeps on a futex and wakes has got what it waited for.
    woke_at = thread.ran_at if kernel_wait(thread) in ("futex", "none") else NEVER
    result.activity, result.cause = "unknown", "unreadable"
    result.since = max(since, worked_at, thread.busy_at, woke_at)


def _has_fatal_xid(gpu: Gpu, since: float) -> bool:
    return any(is_fatal(xid.code) and xid.at > since - _XID_BEFORE_S for xid in gpu.xids)


@lru_cache(maxsize=256)
def _joined(inner: Stack, outer: Stack) -> Stack:
    """One for all ranks, so that they share what is cached about it."""
    return Stack(inner.frames + outer.frames)


def _autograd_thread(rank: Rank) -> Thread | None:
    """On a GPU, backward runs its Python hooks on a native thread of its own."""
    for thread in rank.process.threads[1:]:
        if thread.stack and thread.stack.is_called_from_native_code:
            return thread
    return None
