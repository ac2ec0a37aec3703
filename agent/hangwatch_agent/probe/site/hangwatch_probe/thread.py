"""Runs the probe's thread out of the job's sight.

The thread takes no signal, starts no garbage collection, and is unknown to profilers, debuggers,
`threading` and `sys._current_frames`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
from _functools import partial  # type: ignore[import-not-found]
from _operator import methodcaller

# Bound now, before anything like eventlet replaces them.
from _thread import allocate_lock, get_ident, start_new_thread

from . import collector
from .support import named_like, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_SIGNALS = [*range(1, 32), *range(_signal.SIGRTMIN, _signal.SIGRTMAX + 1)]
"""The C library keeps the numbers in between for itself."""
_STARTING_S = 1.0


class ProbeThread:
    """The one thread of the probe. A fork may start it anew."""

    def __init__(self) -> None:
        self.forget_parent()

    def forget_parent(self) -> None:
        self._ident: int | None = None
        self._running = allocate_lock()

    @property
    def is_running(self) -> bool:
        return self._running.locked()

    def hide(self) -> None:
        """Leave the thread out of the tables of `sys`, which jobs match against `threading`'s.

        Entering it in `threading` instead would hang each job that waits for all its threads.
        """
        current_frames = sys._current_frames
        current_exceptions: Any = getattr(sys, "_current_exceptions", None)

        def frames_for_job() -> dict[int, Any]:
            frames: dict[Any, Any] = current_frames()
            frames.pop(self._ident, None)
            caller = frames[get_ident()] = frames[get_ident()].f_back
            if caller is None:
                del frames[get_ident()]
            return frames

        def exceptions_for_job() -> dict[int, Any]:
            exceptions: dict[Any, Any] = current_exceptions()
            exceptions.pop(self._ident, None)
            return exceptions

        sys._current_frames = named_like(current_frames, frames_for_job)
        if current_exceptions:
            sys._current_exceptions = named_like(current_exceptions, exceptions_for_job)

    def start(self, work: Callable[[], None]) -> None:
        """Start the thread, and wait until it has hidden itself.

        From Python 3.12, a profiler gets the events of all threads, except those that happen
        inside a profile function. So the thread sets one, makes a call, and does all its work
        inside the event for that call.

        Raises RuntimeError if the thread cannot start, or if an audit hook forbids it.
        """
        is_hidden, running = allocate_lock(), self._running

        def run(*_: Any) -> None:
            running.acquire()
            try:
                self._ident = get_ident()
                sys.setprofile(None)
                quietly(_name_this_thread)
                is_hidden.release()
                work()
            except BaseException:
                pass  # Python would print it into the job's output.
            finally:
                self._ident = None
                collector.resume()
                running.release()

        steps = map(methodcaller("__call__"), [partial(sys.setprofile, run), lambda: None])
        # The thread inherits this mask. It must never take a signal that the job has blocked.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)
        has_begun = False
        try:
            if hasattr(sys, "audit"):  # From Python 3.8.
                # Asked here first, since Python would print a refusal on the thread as an error.
                sys.audit("sys.setprofile")
            is_hidden.acquire()
            collector.postpone()  # Until the thread first waits.
            start_new_thread(list, (steps,))
            has_begun = is_hidden.acquire(True, _STARTING_S)
        except BaseException as error:  # An audit hook may raise anything.
            raise RuntimeError("the probe's thread cannot start") from error
        finally:
            if not has_begun:  # It may have died before `run`, and then nothing else does this.
                collector.resume()
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def join(self, timeout_s: float) -> None:
        if self._running.acquire(True, timeout_s):
            self._running.release()


def _name_this_thread() -> None:
    """Name the thread, so that an agent does not take its work for the job's."""
    with open("/proc/thread-self/comm", "wb", buffering=0) as name:
        name.write(b"hangwatch_probe")
