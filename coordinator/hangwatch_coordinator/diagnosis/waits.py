"""What a thread waits for, and where that wait ends: in a worker, a child or another thread."""

import re
from dataclasses import dataclass

from hangwatch_coordinator.diagnosis import frames
from hangwatch_coordinator.diagnosis.frames import Wait
from hangwatch_coordinator.diagnosis.steps import advanced_at
from hangwatch_coordinator.evidence import NEVER, Process, Rank, Thread
from hangwatch_coordinator.stacks import Frame

_MAX_DEPTH = 5
_CROWD = 16
_JUST_BEFORE_S = 5.0
_BY_SYSTEM_CALL: dict[str, Wait] = {
    "sleep": "sleep", "futex": "futex", "wait4": "child", "waitid": "child", "flock": "file_lock",
    "fcntl": "file_lock",
}  # fmt: skip
_BY_WAIT_CHANNEL: list[tuple[str, Wait]] = [
    ("nanosleep", "sleep"),
    ("futex", "futex"),
    ("do_wait", "child"),
    ("locks_|fcntl_setlk", "file_lock"),
    ("n_tty_read", "stdin"),
    (
        "pipe|fifo|partner|sk_|sock|tcp|unix_|inet_|poll|select|wait_woken|rpc|nfs|fuse|request_wait",
        "io",
    ),
]


@dataclass(slots=True)
class Link:
    """A thread, and the one that it waits for if that is known."""

    process: Process
    thread: Thread
    wait: Wait
    since: float
    """Neither it nor anything that it depends on has worked or moved since."""
    role: str = ""
    next: "Link | None" = None

    @property
    def chain(self) -> list["Link"]:
        return [self, *self.next.chain] if self.next else [self]

    @property
    def user_frame(self) -> Frame | None:
        return self.thread.stack.user_frame if self.thread.stack else None


def kernel_wait(thread: Thread) -> Wait:
    if thread.state == "D":
        return "io"
    if thread.target == "stdin":
        return "stdin"
    if thread.system_call:
        return _BY_SYSTEM_CALL.get(thread.system_call, "io")
    channel = thread.wait_channel
    return next(
        (wait for pattern, wait in _BY_WAIT_CHANNEL if channel and re.search(pattern, channel)),
        "none",
    )


def wait_of(thread: Thread) -> Wait:
    """Known frames say most; then the kernel; then the text of the line."""
    if thread.state in ("T", "t"):
        return "stopped"
    if thread.stack is None:
        return kernel_wait(thread)
    reading = frames.read(thread.stack)
    if reading.wait != "none" and not reading.from_line:
        return "io" if thread.state == "D" and reading.wait != "exiting" else reading.wait
    kernel = kernel_wait(thread)
    if kernel in ("none", "futex") and reading.wait != "none":
        return reading.wait
    # A store waits on a socket, and NCCL's blocking wait in short sleeps.
    if (reading.wait, kernel) in (("setup", "io"), ("collective", "sleep")):
        return reading.wait
    return kernel


def follow(rank: Rank, process: Process, thread: Thread) -> Link:
    link = _link(process, thread, "")
    _extend(link, rank, frozenset(), 0, {})
    return link


def _link(process: Process, thread: Thread, role: str) -> Link:
    wait = wait_of(thread)
    return Link(process, thread, wait, _own_since(process, thread, wait), role)


def _extend(
    link: Link,
    rank: Rank,
    seen: frozenset[int],
    depth: int,
    known: dict[tuple[int, int, str], Link],
) -> None:
    """The threads of a pool may all depend on one another, so the paths are too many to walk."""
    if link.wait == "stopped" or depth >= _MAX_DEPTH:
        return
    seen |= {link.thread.id}
    dependencies = [each for each in _dependencies(rank, link) if each[1].id not in seen]
    if len(dependencies) > _CROWD:
        seen |= {thread.id for _, thread, _, _ in dependencies}
    leads = []
    for process, thread, role, is_lead in dependencies:
        other = known.get(key := (id(thread), depth, role))
        if other is None:
            other = known[key] = _link(process, thread, role)
            _extend(other, rank, seen, depth + 1, known)
        # Being seen for the first time is not movement, so only its work counts for a bystander.
        link.since = max(link.since, other.since if is_lead else _worked_at(other))
        if is_lead:
            leads.append(other)
    if leads:
        link.next = max(leads, key=_interest)


def _worked_at(link: Link) -> float:
    process, thread = link.process, link.thread
    own = max(thread.busy_at, thread.io_at, min(process.traffic_at, thread.ran_at))
    if thread.stack is None:
        own = max(own, process.busy_at, process.io_at, process.traffic_at)
    return max(own, link.since) if link.since > thread.place_since else own


def _own_since(process: Process, thread: Thread, wait: Wait) -> float:
    since = max(thread.place_since, thread.busy_at, thread.io_at)
    if wait == "stopped":
        return max(since, thread.ran_at)
    if thread is process.threads[0]:
        since = max(since, advanced_at(process))
    if thread.stack is None:
        return max(since, process.busy_at, process.io_at, process.traffic_at)
    if thread.state == "D":  # Slow storage wakes it again and again; dead storage does not.
        since = max(since, thread.ran_at)
    if wait in ("futex", "none", "io"):  # It may have handed the work to a native thread pool.
        since = max(since, process.native_busy_at)
    if wait in ("futex", "none") and len(process.threads) == 1:
        since = max(since, process.io_at, process.traffic_at)
    # A send into a full buffer moves data for a long time without waking its thread.
    sends = wait == "io" and thread.system_call in ("sendto", "sendmsg", "write", "writev")
    return max(since, process.traffic_at if sends else min(process.traffic_at, thread.ran_at))


def _interest(link: Link) -> tuple[bool, bool, float]:
    end = link.chain[-1]
    return end.wait == "stopped" or end.thread.state == "D", end.user_frame is not None, -link.since


Dependency = tuple[Process, Thread, str, bool]
"""A process, its thread, what to call it, and whether the wait is known to lead there."""


def _dependencies(rank: Rank, link: Link) -> list[Dependency]:
    """Work elsewhere counts only if this thread may depend on it."""
    process, thread, wait = link.process, link.thread, link.wait
    if len(process.threads) == 1 and not rank.children:
        return []
    children = [child for child in rank.children if child.parent_pid == process.pid]
    if process is rank.process:  # Orphans too: a shell may have left its command behind.
        family = {process.pid, *(child.pid for child in rank.children)}
        children += [child for child in rank.children if child.parent_pid not in family]
    others = [other for other in process.threads if other is not thread and other.stack]
    if thread.stack is None:
        return [_child(child, is_lead=wait == "child") for child in children]
    if wait == "dataloader":
        workers = [c for c in children if _is_data_worker(c) or c.threads[0].stack is None]
        pinning = [t for t in others if t.stack and frames.read(t.stack).is_pin_memory]
        return [
            (w, w.threads[0], "DataLoader worker", _is_data_worker(w) and not _is_idle_worker(w))
            for w in workers
        ] + [_thread(process, t, is_lead=False) for t in pinning]
    children = [child for child in children if not _is_data_worker(child)]
    in_pool = [t for t in others if t.stack and frames.read(t.stack).is_pool_thread]
    user_frame = thread.stack.user_frame
    if wait in ("join", "exiting"):
        awaited = [t for t in others if t.id in thread.awaits]
        found = [_thread(process, t, is_lead=bool(awaited)) for t in awaited or others]
        # Joining a pool, or exiting, waits for all of its threads and processes in turn.
        if wait == "exiting" or "concurrent/futures/" in thread.stack.signature:
            found += [_thread(process, t, is_lead=False) for t in others if t not in awaited]
            found += [_child(child, is_lead=False) for child in children]
        return found
    if wait in ("child", "future", "barrier") or (
        wait == "io" and not thread.target.startswith(("socket to", "/"))
    ):
        busy_pool = [_thread(process, t, is_lead=wait != "io" and _has_task(t)) for t in in_pool]
        recent = link.since - _JUST_BEFORE_S
        return busy_pool + [
            _child(c, is_lead=wait != "io" and (_has_task(c.threads[0]) or _is_command(c, recent)))
            for c in children
        ]
    if wait in ("queue", "lock", "futex"):
        found = _feeders(process, thread, others, wait)
        if "multiprocessing/" in thread.stack.signature.partition("\n")[0] or (
            wait == "queue" and "multiprocessing/queues.py" in thread.stack.signature
        ):
            found += [
                _child(c, is_lead=wait == "queue" and _has_task(c.threads[0])) for c in children
            ]
        return found
    polls = user_frame is not None and (user_frame.polls or not user_frame.source)
    loops = user_frame is not None and any(h.startswith("while") for h in user_frame.headers)
    return [_thread(process, t, is_lead=False) for t in others if polls] + [
        _child(child, is_lead=False)
        for child in children
        if polls or loops or child.started_at > thread.place_since - _JUST_BEFORE_S or wait == "io"
    ]


def _feeders(
    process: Process, thread: Thread, others: list[Thread], wait: Wait
) -> list[Dependency]:
    """Threads that may end a wait on a queue or a lock, going by their objects and their source."""
    receiver = frames.read(thread.stack).receiver if thread.stack else ""
    found = []
    for other in others:
        own = [f for f in other.stack.frames if not f.origin.package] if other.stack else []
        named = any(receiver in frame.hands_to for frame in own)
        if other.id in thread.awaits or named:
            # A lock's holder is not what is stuck here: the line to look at is the one that asks.
            found.append(_thread(process, other, is_lead=wait == "queue" and bool(own)))
        elif any(frame.hands_to or not frame.source for frame in own) or (
            not own and wait == "queue"
        ):
            found.append(_thread(process, other, is_lead=False))
    return found


def _thread(process: Process, thread: Thread, *, is_lead: bool) -> Dependency:
    return process, thread, f"thread {thread.name or thread.id}", is_lead


def _child(child: Process, *, is_lead: bool) -> Dependency:
    return child, child.threads[0], f"child {child.name}", is_lead


def _has_task(thread: Thread) -> bool:
    return thread.stack is not None and thread.stack.user_frame is not None


def _is_command(child: Process, started_after: float) -> bool:
    """Started for this very wait, and not one of a pool's idle workers."""
    stack = child.threads[0].stack
    return child.started_at > started_after and not (stack and frames.read(stack).is_pool_thread)


def _is_data_worker(process: Process) -> bool:
    stack = process.threads[0].stack
    return process.name == "pt_data_worker" or (
        stack is not None and frames.read(stack).is_data_worker
    )


def _is_idle_worker(worker: Process) -> bool:
    thread = worker.threads[0]
    if thread.state in ("T", "t", "D"):
        return False
    if thread.stack is None:
        return thread.frozen_since == NEVER and "poll" in thread.wait_channel
    return "queues.py:get\ntorch/utils/data/_utils/worker.py:_worker_loop" in thread.stack.signature
