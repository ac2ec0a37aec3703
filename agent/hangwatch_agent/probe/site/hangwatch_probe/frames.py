"""Copies the stacks of the job's threads, without holding on to their frames.

If a function returned while the probe held its frame, its values would be freed on the probe's
thread, and their `__del__` would run there. So the frames are fetched, copied and let go by a row
of calls into C with no bytecode between them, during which no other thread can run.

Reading `f_code` raises an audit event, and common libraries have a hook in Python that would run in
between. So an outline, which is all that routine readings use, takes only each frame's `repr`.
"""

from __future__ import annotations

import gc
import os
import sys
from _codecs import unicode_escape_decode
from _functools import partial  # type: ignore[import-not-found]
from _operator import attrgetter, methodcaller
from _thread import get_ident
from itertools import repeat, starmap
from sys import _current_frames

from . import collector
from .support import fields, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, Callable, Iterator, List, Tuple

    Place = Tuple[str, int, str]
    """A file, a line and a function."""
    Outline = Tuple[List[Place], List[str]]
    """The places of a thread's frames and the `repr` of each, innermost first."""

OUR_FOLDER = os.path.dirname(__file__) + "/"
_MAX_FRAMES, _OUTERMOST_FRAMES = 512, 32
_CALL = methodcaller("__call__")
_POSITION = attrgetter("f_code", "f_lineno", "f_lasti")
_MAX_PLACES = 4096
_BEFORE_ADDRESS, _BEFORE_PLACE = "<frame at ", ", file "
_BACK = attrgetter("f_back")
_maps: Any = partial(map, map)
"""Pairs functions with lists, and gives a `map` of each pair."""
_filters: Any = partial(map, filter, repeat(None))
"""Gives each of some iterators without its Nones."""
_DEADLOCKS_IN_A_COLLECTION = (3, 11) <= sys.version_info < (3, 11, 8)
"""These releases deadlock if the garbage collector runs inside `sys._current_frames`."""
_INTERPRETERS: Any = sys.version_info >= (3, 12) and quietly(
    __import__, "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
)
_is_gil_enabled = getattr(sys, "_is_gil_enabled", True.__bool__)
_list_interpreters = _INTERPRETERS.list_all if _INTERPRETERS else ["main"].copy


class Returned(Exception):
    """The function whose locals were wanted has returned."""


class NoSingleGil(Exception):
    """Stacks cannot be read safely, as `can_be_read` explains."""


class _Places(dict):  # type: ignore[type-arg]
    """Maps the end of a frame's `repr`, as in "'a.py', line 3, code f>", to its place."""

    def __missing__(self, text: str) -> Place:
        if len(self) > _MAX_PLACES:
            self.clear()
        quoted, _, rest = text[:-1].rpartition(", line ")
        line, _, function = rest.partition(", code ")
        file = unicode_escape_decode(quoted[1:-1].encode("latin-1", "backslashreplace"))[0]
        place = self[text] = (file, max(0, int(line)), function)
        return place


_PLACES = _Places()


class ThreadCopier:
    """Copies what `copy`, a function in C, makes of each of one thread's frames.

    The probe wakes with cold caches, where making a row of calls costs as much as running it. So
    the row is made once, of endless iterators. Only one thread may use it.
    """

    def __init__(self, thread: int, copy: Callable[[Any], Any] = repr) -> None:
        self.thread = thread
        self._frames: list[Any] = []
        frames = repeat(self._frames)
        copies = map(list, _maps(repeat(copy), frames))
        self._row = zip(_fetches(thread, self._frames), copies, map(list.clear, frames)).__next__

    def copies(self) -> list[Any]:
        try:
            results = _run_uninterrupted(self._row)
        finally:
            self._frames.clear()  # An error may have ended the row early.
        return results[0][1] if results else []

    def outline(self) -> Outline:
        """Return the thread's outline, with the probe's own frames. `copy` must be `repr`."""
        return _outline_of(self.copies())


class Frame:
    """A copy of where one frame stood, under the names that a real frame uses."""

    __slots__ = ("_height", "_thread", "_values", "f_code", "f_lasti", "place")

    def __init__(self, thread: int, height: int, position: tuple[CodeType, int, int]) -> None:
        """`height` counts from the thread's outermost frame, which has 1."""
        self.f_code, line, self.f_lasti = position
        self.place: Place = (self.f_code.co_filename, line or 0, self.f_code.co_name)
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
                _fetches(self._thread, frames).__next__,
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


def address_of(text: str) -> int:
    """Return the address of the frame with this `repr`."""
    return int(text[len(_BEFORE_ADDRESS) : text.index(_BEFORE_PLACE)], 16)


def outlines() -> dict[int, Outline]:
    """Return the outline of every other thread, the newest thread first."""
    return {thread: _outline_of(texts) for thread, texts in _copy_threads(repr).items()}


def stack(thread: int) -> list[Frame]:
    """Return a thread's frames with their code, innermost first, less the probe's own.

    An audit hook may interrupt this, so it is only for rare readings.
    """
    return _frames_of(thread, ThreadCopier(thread, _POSITION).copies())


def stacks() -> dict[int, list[Frame]]:
    """Return the stack of every other thread."""
    return {thread: _frames_of(thread, found) for thread, found in _copy_threads(_POSITION).items()}


def shortened(frames: list[Any]) -> list[Any]:
    """Return a stack within the protocol's limit, by leaving out the middle of a deep recursion."""
    if len(frames) <= _MAX_FRAMES:
        return frames
    return frames[: _MAX_FRAMES - _OUTERMOST_FRAMES] + frames[-_OUTERMOST_FRAMES:]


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


def _outline_of(texts: list[str]) -> Outline:
    return [_PLACES[text.partition(_BEFORE_PLACE)[2]] for text in texts], texts


def _frames_of(thread: int, positions: list[Any]) -> list[Frame]:
    return [
        Frame(thread, len(positions) - depth, position)
        for depth, position in enumerate(positions)
        if not position[0].co_filename.startswith(OUR_FOLDER)
    ]


def _copy_threads(copy: Callable[[Any], Any]) -> dict[int, list[Any]]:
    """Return what `copy` makes of the frames of every other thread, all at one moment.

    One list gets the innermost frames, then their callers, and so on. A frame's hash names it.
    """
    innermost: dict[int, Any] = {}
    threads: list[int] = []
    frames: list[Any] = []
    rows: list[Any] = []
    described = zip(map(hash, frames), zip(map(copy, frames), map(hash, map(_BACK, frames))))
    _run_uninterrupted(
        map(innermost.update, _current_frames_each_time()).__next__,
        partial(list, map(bool, map(innermost.pop, [get_ident()], [None]))),
        partial(threads.extend, innermost),
        partial(frames.extend, map(innermost.pop, threads)),
        partial(frames.extend, filter(None, map(_BACK, frames))),
        partial(rows.extend, described),
        frames.clear,
    )
    by_hash, found = dict(rows), {}
    for thread, (key, _) in zip(threads, rows):
        copies: list[Any] = []
        while key in by_hash:
            one, key = by_hash.pop(key)
            copies.append(one)
        found[thread] = copies
    return found


def _current_frames_each_time() -> Iterator[Any]:
    """Return an endless iterator that fetches the frames, or none if a subinterpreter exists."""
    if not _INTERPRETERS:
        return starmap(_current_frames, repeat(()))
    interpreter_counts = map(len, starmap(_list_interpreters, repeat(())))
    return map(_CALL, map({1: _current_frames}.get, interpreter_counts, repeat(dict)))


def _fetches(thread: int, frames: list[Any]) -> Iterator[Any]:
    """Return an endless iterator, each step of which puts the thread's frames into the list.

    It adds the innermost one, and then walks the list while it lengthens it with their callers.
    """
    lookups = map(attrgetter("get"), _current_frames_each_time())
    innermost = _maps(lookups, repeat([thread]))
    callers = _maps(repeat(_BACK), repeat(frames))
    return zip(map(frames.extend, _filters(innermost)), map(frames.extend, _filters(callers)))


def _run_uninterrupted(*calls: Callable[[], Any]) -> list[Any]:
    """Return the results of the calls, or make none if stacks cannot be read."""
    if not can_be_read():
        return []
    if not _DEADLOCKS_IN_A_COLLECTION or collector.is_postponed() or not gc.isenabled():
        return list(map(_CALL, calls))
    try:
        return list(map(_CALL, (gc.disable, *calls, gc.enable)))[1:-1]
    except BaseException:
        gc.enable()
        raise
