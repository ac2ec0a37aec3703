"""Turns dumped processes into evidence, each once however often it was dumped."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from hangwatch_coordinator.diagnosis.frames import read
from hangwatch_coordinator.evidence import NEVER, Process, Thread
from hangwatch_coordinator.saved.dumps import DumpedProcess, DumpedThread, is_native
from hangwatch_coordinator.saved.numbering import Where, locate
from hangwatch_coordinator.stacks import Frame, Stack
from hangwatch_proto import limits

STILL_SINCE, NOW = 0.0, 3600.0
"""The diagnosis asks for how long a thread has not moved. Of a dump we can only assume it."""

_ENTRY_POINTS = ("<module>", "_run_module_as_main")
_COMPARED_STACKS = 64
# What the innermost native frames say about a wait, as the system call that it comes down to.
_NATIVE_CALLS = {
    "time_sleep": "sleep", "pysleep": "sleep", "PyThread_acquire_lock_timed": "futex",
    "os_waitpid": "wait4", "flock": "flock", "_Py_read": "read", "_Py_write": "write",
}  # fmt: skip
_NATIVE_WAIT = re.compile(r"^c10d::.*::wait|^cuda(?:Stream|Device|Event)Synchronize|^nccl[A-Z]")


@dataclass(eq=False)
class Member:
    dumped: DumpedProcess
    where: Where
    process: Process
    is_active: bool
    native_stack: Stack | None
    times_dumped: int = 1
    has_moved: bool = False
    """Its dumps differ in the user's line or in a step counter."""
    was_cut_off: bool = False

    @property
    def stack(self) -> Stack | None:
        return self.process.threads[0].stack

    @property
    def waits_natively(self) -> bool:
        """For its peers or its GPU, as `--native` shows."""
        inner = takewhile(is_native, self.native_stack.frames if self.native_stack else ())
        return any(_NATIVE_WAIT.search(frame.function) for frame in inner)

    @property
    def script(self) -> str:
        """From the stack, because the command line may hold secrets."""
        outer = reversed(self.stack.frames if self.stack else ())
        return next((f.origin.short for f in outer if not f.origin.package), "")


def members_of(dumps: Sequence[DumpedProcess]) -> list[Member]:
    # Text shortens paths and JSON does not. Together, they must be spelled alike to compare.
    shorten = any(not dump.short_paths and _has_short_paths(dump) for dump in dumps)
    stacks = _Stacks()
    found: dict[object, Member] = {}
    for dump in dumps:
        where = locate(dump)
        member = _member(dump, where, stacks, dump.short_paths if shorten else {})
        # Containers have the same pids, so the pid alone does not name a process.
        is_placed = (
            where.node
            or where.rank is not None
            or str(dump.pid) in re.findall(r"\d{3,}", where.stem)
        )
        scope = where._replace(stem="") if is_placed else (dump.file, where, dump.command_hash)
        key = (scope, dump.rank_option, dump.pid) if dump.pid else object()
        if earlier := found.get(key):
            member.times_dumped += earlier.times_dumped
            member.has_moved = earlier.has_moved or _have_moved(earlier, member)
        found[key] = member
    members = list(found.values())
    _complete_cut_off(members)
    return members


class _Stacks:
    """Equal stacks are one object, so that what follows from each is worked out once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Frame, ...], Stack] = {}

    def of(self, frames: Iterable[Frame]) -> Stack | None:
        kept = tuple(frames)
        if len(kept) > limits.FRAMES_PER_STACK:
            outermost = limits.OUTERMOST_FRAMES
            kept = kept[: limits.FRAMES_PER_STACK - outermost] + kept[-outermost:]
        return self._known.setdefault(kept, Stack(kept)) if kept else None


def _has_short_paths(dump: DumpedProcess) -> bool:
    return any(f.file[0] not in "/<" and not is_native(f) for f in dump.threads[0].frames)


def _member(dump: DumpedProcess, where: Where, stacks: _Stacks, paths: dict[str, str]) -> Member:
    main = max(dump.threads, key=lambda thread: _signs_of_main(thread, dump.pid))
    ordered = [main, *(thread for thread in dump.threads if thread is not main)]
    threads = []
    for index, thread in enumerate(ordered[: limits.THREADS_PER_PROCESS]):
        frames = [frame for frame in thread.frames if not is_native(frame)]
        if paths:
            frames = [frame._replace(file=paths[frame.file]) for frame in frames]
        stack = stacks.of(frames)
        # Where py-spy cannot find a thread's id, it calls the thread active without knowing.
        works = thread.is_active and thread.id and stack and read(stack).wait == "none"
        threads.append(
            Thread(
                thread.id or -(dump.pid * limits.THREADS_PER_PROCESS + index),
                thread.name,
                stack,
                system_call=_native_call(thread),
                busy_at=NOW if works else NEVER,
                confirmed_at=NOW,
                frozen_since=STILL_SINCE,
                place_since=STILL_SINCE,
            )
        )
    process = Process(dump.pid, tuple(threads), tuple(main.counters[:32]), name="process")
    if threads[0].stack is None:
        process.stack_error = "its dump has no Python frames"
    native = stacks.of(main.frames) if any(map(is_native, main.frames)) else None
    return Member(dump, where, process, main.is_active, native)


def _signs_of_main(thread: DumpedThread, pid: int) -> tuple[bool, bool, bool]:
    from_top = any(frame.function in _ENTRY_POINTS for frame in thread.frames[-4:])
    return thread.id == pid, thread.name == "MainThread", from_top


def _native_call(thread: DumpedThread) -> str:
    for frame in takewhile(is_native, thread.frames):
        if call := _NATIVE_CALLS.get(frame.function.removesuffix("_impl")):
            return call
    return ""


def _have_moved(before: Member, after: Member) -> bool:
    first, last = (m.stack.user_frame if m.stack else None for m in (before, after))
    if first and last and (first.function, first.line) != (last.function, last.line):
        return True
    steps = {(c.function, c.name): c.value for c in before.process.counters}
    return any(steps.get((c.function, c.name), c.value) != c.value for c in after.process.counters)


def _complete_cut_off(members: Sequence[Member]) -> None:
    """A stack that lost its last lines would form a group of one, and be blamed for that."""
    stacks = dict.fromkeys(member.stack for member in members if member.stack)
    whole = [s for s in stacks if s.frames[-1].function in _ENTRY_POINTS][:_COMPARED_STACKS]
    for member in members:
        if member.stack and member.stack.frames[-1].function not in _ENTRY_POINTS:
            frames = member.stack.frames
            if longer := next((s for s in whole if s.frames[: len(frames)] == frames), None):
                member.process.threads[0].stack, member.was_cut_off = longer, True
