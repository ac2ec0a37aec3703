"""Turns dumped processes into evidence, each once however often it was dumped."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from hangwatch_coordinator.catalog.frames import make_frame
from hangwatch_coordinator.catalog.meaning import ENTRY_FUNCTIONS, meaning_of
from hangwatch_coordinator.model.evidence import NEVER, Process, Thread
from hangwatch_coordinator.model.saved import SNAPSHOT_AT
from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_coordinator.model.terms import Wait
from hangwatch_coordinator.offline.py_spy.dumps import DumpedProcess, DumpedThread, is_native
from hangwatch_coordinator.offline.py_spy.numbering import Placement, locate
from hangwatch_proto import limits
from hangwatch_proto.formats.values import shorten

_ENTRY_POINTS = ("<module>", "_run_module_as_main")
_COMPARED_STACKS = 64
# What the innermost native frames say about a wait, as the system call that it comes down to.
_NATIVE_CALLS = {
    "time_sleep": "sleep", "pysleep": "sleep", "PyThread_acquire_lock_timed": "futex",
    "os_waitpid": "wait4", "flock": "flock", "_Py_read": "read", "_Py_write": "write",
}  # fmt: skip


@dataclass(eq=False)
class SavedProcess:
    """One process, from the last of its dumps."""

    dumped: DumpedProcess
    placement: Placement
    process: Process
    is_active: bool
    native_stack: Stack | None
    times_dumped: int = 1
    has_moved: bool = False
    """Its dumps differ in the user's line or in a step counter."""
    was_cut_off: bool = False

    @property
    def stack(self) -> Stack | None:
        return self.process.main_thread.stack

    @property
    def script(self) -> str:
        """The name of its script, from the stack, because the command line may hold secrets."""
        return script_of(self.stack)


def script_of(stack: Stack | None) -> str:
    """Return the name of the outermost file of the user's code on a stack, if it has any."""
    outer = reversed(stack.frames if stack else ())
    return next((frame.location.short for frame in outer if not frame.location.package), "")


def processes_of(dumps: Sequence[DumpedProcess]) -> list[SavedProcess]:
    """Return one process for all dumps of it, with whether it moved between them."""
    # Text shortens paths and JSON does not. Together, they must be spelled alike to compare.
    has_text = any(not dump.short_paths and _has_short_paths(dump) for dump in dumps)
    stacks = _Stacks()
    found: dict[object, SavedProcess] = {}
    for dump in dumps:
        placement = locate(dump)
        saved = _saved_process(dump, placement, stacks, dump.short_paths if has_text else {})
        # Containers have the same pids, so the pid alone does not name a process.
        is_placed = (
            placement.node
            or placement.rank is not None
            or str(dump.pid) in re.findall(r"\d{3,}", placement.stem)
        )
        scope = (
            placement._replace(stem="") if is_placed else (dump.file, placement, dump.command_hash)
        )
        key = (scope, dump.rank_option, dump.pid) if dump.pid else object()
        if earlier := found.get(key):
            saved.times_dumped += earlier.times_dumped
            saved.has_moved = earlier.has_moved or _have_moved(earlier, saved)
        found[key] = saved
    processes = list(found.values())
    _complete_cut_off(processes)
    return processes


class _Stacks:
    """Makes equal stacks one object, so that what follows from each is worked out once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Frame, ...], Stack] = {}

    def of(self, frames: Sequence[Frame]) -> Stack | None:
        kept = tuple(shorten(frames))
        return self._known.setdefault(kept, Stack(kept)) if kept else None


def _has_short_paths(dump: DumpedProcess) -> bool:
    return any(
        not f.file.startswith(("/", "<")) and not is_native(f) for f in dump.threads[0].frames
    )


def _saved_process(
    dump: DumpedProcess, placement: Placement, stacks: _Stacks, paths: dict[str, str]
) -> SavedProcess:
    main = max(dump.threads, key=lambda thread: _signs_of_main(thread, dump.pid))
    ordered = [main, *(thread for thread in dump.threads if thread is not main)]
    threads = []
    for index, thread in enumerate(ordered[: limits.THREADS_PER_PROCESS]):
        frames = [frame for frame in thread.frames if not is_native(frame)]
        if paths:
            frames = [make_frame(paths[frame.file], frame.line, frame.function) for frame in frames]
        stack = stacks.of(frames)
        # Where py-spy cannot find a thread's id, it calls the thread active without knowing.
        works = thread.is_active and thread.id and stack and meaning_of(stack).wait is Wait.NONE
        threads.append(
            Thread(
                thread.id or -(dump.pid * limits.THREADS_PER_PROCESS + index),
                thread.name,
                stack,
                system_call=_native_call(thread),
                busy_at=SNAPSHOT_AT if works else NEVER,
                confirmed_at=SNAPSHOT_AT,
            )
        )
    process = Process(dump.pid, tuple(threads), tuple(main.counters[:32]), name="process")
    if process.main_thread.stack is None:
        process.stack_error = "its dump has no Python frames"
    native = stacks.of(main.frames) if any(map(is_native, main.frames)) else None
    return SavedProcess(dump, placement, process, main.is_active, native)


def _signs_of_main(thread: DumpedThread, pid: int) -> tuple[bool, bool, bool]:
    from_top = any(frame.function in _ENTRY_POINTS for frame in thread.frames[-4:])
    return thread.id == pid, thread.name == "MainThread", from_top


def _native_call(thread: DumpedThread) -> str:
    for frame in takewhile(is_native, thread.frames):
        if call := _NATIVE_CALLS.get(frame.function.removesuffix("_impl")):
            return call
    return ""


def _have_moved(before: SavedProcess, after: SavedProcess) -> bool:
    first, last = (m.stack.user_frame if m.stack else None for m in (before, after))
    if first and last and (first.function, first.line) != (last.function, last.line):
        return True
    steps = {(c.function, c.name): c.value for c in before.process.counters}
    return any(steps.get((c.function, c.name), c.value) != c.value for c in after.process.counters)


def reaches_entry(stack: Stack) -> bool:
    """Return whether a stack has the frame with which a program or a thread begins."""
    return any(frame.function in ENTRY_FUNCTIONS for frame in stack.frames)


def _complete_cut_off(processes: Sequence[SavedProcess]) -> None:
    """Complete each stack that lost its last lines from a peer's.

    It would otherwise form a group of one, and be blamed for that.
    """
    stacks = dict.fromkeys(saved.stack for saved in processes if saved.stack)
    whole = [s for s in stacks if s.frames[-1].function in _ENTRY_POINTS][:_COMPARED_STACKS]
    for saved in processes:
        if saved.stack and saved.stack.frames[-1].function not in _ENTRY_POINTS:
            frames = saved.stack.frames
            if longer := next((s for s in whole if s.frames[: len(frames)] == frames), None):
                saved.process.main_thread.stack, saved.was_cut_off = longer, True
