"""Copies the stacks of the job's threads, without holding on to their frames.

If a function returned while the probe held its frame, its values would be freed on the probe's
thread, and their `__del__` would run there. So the frames are fetched, copied and let go by a row
of calls into C with no bytecode between them, during which no other thread can run.
"""

from __future__ import annotations

import gc
import os
import sys
from _functools import partial  # type: ignore[import-not-found]
from _operator import attrgetter, methodcaller
from _thread import get_ident
from sys import _current_frames

from . import collector
from .support import fields, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, Callable, Iterator, List, Tuple

    Place = Tuple[str, int, str]
    """A file, a line and a function."""
    Outline = Tuple[List[Place], List[int]]
    """The places of a thread's frames and their addresses, innermost first."""

OUR_FOLDER = os.path.dirname(__file__) + "/"
_MAX_FRAMES, _OUTERMOST_FRAMES = 512, 32
_CALL = methodcaller("__call__")
_POSITION = attrgetter("f_code", "f_lineno", "f_lasti")
_PLACE = attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")
_BACK = attrgetter("f_back")
_DEADLOCKS_IN_A_COLLECTION = (3, 11) <= sys.version_info < (3, 11, 8)
"""These releases deadlock if the garbage collector runs inside `sys._current_frames`."""
_INTERPRETERS: Any = sys.version_info >= (3, 12) and quietly(
    __import__, "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
)
_is_gil_enabled = getattr(sys, "_is_gil_enabled", True.__bool__)
_list_interpreters = _INTERPRETERS.list_all if _INTERPRETERS else ["main"].copy


class Returned(Exception):
    """The function whose locals were wanted has returned."""


class Frame:
    """A copy of where one frame stood, under the names that a real frame uses."""

    __slots__ = ("_height", "_thread", "_values", "address", "f_code", "f_lasti", "place")

    def __init__(
        self, thread: int, height: int, position: tuple[CodeType, int, int], address: int
    ) -> None:
        """`height` counts from the thread's outermost frame, which has 1."""
        code, line, self.f_lasti = position
        self.f_code, self.address = code, address
        self.place: Place = (code.co_filename, line or 0, code.co_name)
        self._thread, self._height = thread, height
        self._values: dict[str, Any] | None = None

    @property
    def f_locals(self) -> dict[str, Any]:
        """Fetch the function's present values, or raise Returned.

        Before Python 3.13 this keeps those values alive until the function returns. So callers
        use it only where the frame's code shows that it matters.
        """
        if self._values is None:
            frames: list[Any] = []
            found: list[Any] = []
            _run_uninterrupted(
                *_steps_to_fetch(self._thread, frames),
                partial(frames.__delitem__, slice(None, -self._height)),
                partial(frames.__delitem__, slice(1, None)),
                partial(found.extend, map(attrgetter("f_code"), frames)),
                partial(found.extend, map(dict, map(attrgetter("f_locals"), frames))),
                frames.clear,
            )
            if not found or found[0] is not self.f_code:
                raise Returned
            self._values = found[1]
        return self._values


def can_be_read() -> bool:
    """Return whether one GIL holds all threads. Reading a running thread can crash the process.

    That is not so in a free-threaded Python, nor beside subinterpreters from Python 3.12.
    """
    return _is_gil_enabled() and len(_list_interpreters()) == 1


def innermost_files() -> dict[int, str]:
    """Return the file in which each other thread stands."""
    frames: dict[int, Any] = {}
    threads: list[int] = []
    files: list[str] = []
    file_of = attrgetter("f_code.co_filename")
    _run_uninterrupted(
        partial(list, map(frames.update, _current_frames_when_due())),
        partial(threads.extend, frames),
        partial(files.extend, map(file_of, map(frames.get, threads))),
        frames.clear,
    )
    return {thread: file for thread, file in zip(threads, files) if thread != get_ident()}


def stack(thread: int) -> list[Frame]:
    """Return a thread's frames, innermost first, less the probe's own."""
    frames: list[Any] = []
    positions: list[Any] = []
    addresses: list[int] = []
    _run_uninterrupted(
        *_steps_to_fetch(thread, frames),
        partial(positions.extend, map(_POSITION, frames)),
        partial(addresses.extend, map(id, frames)),
        frames.clear,
    )
    return [
        Frame(thread, height, position, address)
        for height, position, address in zip(range(len(positions), 0, -1), positions, addresses)
        if not position[0].co_filename.startswith(OUR_FOLDER)
    ]


def outline(thread: int) -> Outline:
    """Return the places and the addresses of a thread's frames, at a third of the cost of `stack`.

    The probe's own frames are among them, and a line may be None.
    """
    frames: list[Any] = []
    places: list[Place] = []
    addresses: list[int] = []
    _run_uninterrupted(
        *_steps_to_fetch(thread, frames),
        partial(places.extend, map(_PLACE, frames)),
        partial(addresses.extend, map(id, frames)),
        frames.clear,
    )
    return places, addresses


def stacks() -> dict[int, list[Frame]]:
    """Return the stack of every other thread, the newest thread first."""
    return {thread: stack(thread) for thread in innermost_files()}


def shortened(frames: list[Any]) -> list[Any]:
    """Return a stack within the protocol's limit, by leaving out the middle of a deep recursion."""
    if len(frames) <= _MAX_FRAMES:
        return frames
    return frames[: _MAX_FRAMES - _OUTERMOST_FRAMES] + frames[-_OUTERMOST_FRAMES:]


def own_frame() -> Frame:
    """Return the frame of the probe's function that calls this."""
    frame = sys._getframe(1)
    return Frame(get_ident(), 0, _POSITION(frame), id(frame))


def thread_ids_and_names(main_thread: int) -> dict[int, tuple[int, str]]:
    """Return the kernel's id and the name of each thread that `threading` knows.

    The id is 0 where it is unknown: before Python 3.8, and for a thread that Python did not start.
    """
    found = {}
    for ident, thread in fields(sys.modules.get("threading")).get("_active", {}).copy().items():
        own = fields(thread)
        is_foreign = type(thread).__name__ == "_DummyThread"  # Its entry may outlive it.
        found[ident] = 0 if is_foreign else own.get("_native_id") or 0, own.get("_name") or ""
    found[main_thread] = os.getpid(), found.get(main_thread, (0, "MainThread"))[1]
    return found


def _current_frames_when_due() -> Iterator[Any]:
    """Return an iterator that fetches the frames, unless a subinterpreter exists by then."""
    interpreter_count = map(len, map(_CALL, [_list_interpreters]))
    return map(_CALL, filter(None, map({1: _current_frames}.get, interpreter_count)))


def _steps_to_fetch(thread: int, frames: list[Any]) -> list[Callable[[], Any]]:
    """Return calls that fill `frames`. The second one walks the list while it lengthens it."""
    innermost = map(methodcaller("get", thread), _current_frames_when_due())
    return [
        partial(frames.extend, filter(None, innermost)),
        partial(frames.extend, filter(None, map(_BACK, frames))),
    ]


def _run_uninterrupted(*steps: Callable[[], Any]) -> None:
    if not can_be_read():
        return
    if not _DEADLOCKS_IN_A_COLLECTION or collector.is_postponed() or not gc.isenabled():
        list(map(_CALL, steps))
        return
    try:
        list(map(_CALL, (gc.disable, *steps, gc.enable)))
    except BaseException:
        gc.enable()
        raise
