"""Reports the exception that ends a process, and the one that its main thread is handling.

`sys.excepthook` is left alone. Libraries act differently when they find it taken, and jobs also
call it for errors that they have caught.
"""

from __future__ import annotations

import sys
from time import monotonic

from . import frames
from .files import ExitFile
from .frameworks.checkpoint import shared_error
from .record import RecordReader
from .support import fields, is_a, named_like, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CATCHERS = {
    "print_exc": ("/multiprocessing/process.py", "_bootstrap"),
    "format_exc": ("/torch/multiprocessing/spawn.py", "_wrap"),
}
"""For functions of `traceback`, the caller that is about to end a child for an exception."""
_PROGRAMS = ("__main__", "runpy")
_HEAD_CHARS = _TAIL_CHARS = 6000
_CHAINED = 32
_FRAMES = 200
_PLAIN_TYPES = (str, bytes, int, float, bool, type(None))
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3")


class ExceptionReports:
    """Writes an uncaught exception into the exit file, and after it the rank's record."""

    def __init__(self, exit_file: ExitFile, records: RecordReader) -> None:
        self.has_agent = False
        """Without one, nobody would read a record."""
        self._exit_file, self._records = exit_file, records
        self._has_reported = self._owes_record = self._has_hooked_multiprocessing = False

    def hook_multiprocessing(self) -> None:
        """Report a child's exception too, which multiprocessing catches so that no excepthook runs.

        Wrapping the functions that print it leaves the child's stack and traceback as they are.
        """
        import traceback

        if not self._has_hooked_multiprocessing:
            self._has_hooked_multiprocessing = True
            for name, catcher in _CATCHERS.items():
                setattr(traceback, name, self._reporting(getattr(traceback, name), *catcher))

    def report_uncaught(self) -> None:
        """Report the exception that has ended the main program, if one has.

        Python leaves it in `sys.last_value`. So do test runners and shells, for errors that they
        have caught, but then the outermost frame of its traceback has a caller or is running.
        """
        error = fields(sys).get("last_value")
        if error is None or self._has_reported or hasattr(sys, "ps1"):
            return
        trace = error.__traceback__
        if trace is not None:
            top, running = trace.tb_frame, frames.stack(self._records.main_thread)
            is_program = top.f_back is None and top.f_globals.get("__name__") in _PROGRAMS
            if not is_program or any(frame.f_code is top.f_code for frame in running):
                return
        elif not isinstance(error, SyntaxError):
            return
        self._report(error)

    def write_record(self) -> None:
        """Write the record after the job's traceback, since a launcher may end us at any moment."""
        if self._owes_record and self.has_agent and self._records.has_had_groups:
            self._owes_record = False
            self._exit_file.append(self._records.read())

    def in_hand(self) -> dict[str, Any] | None:
        if not frames.can_be_read():
            return None
        error: Any = sys._current_exceptions().get(self._records.main_thread)
        error = error[1] if isinstance(error, tuple) else error
        return _describe(error) if error is not None else None

    def _reporting(self, original: Any, file: str, function: str) -> Any:
        def report_if_fatal(caller: Any) -> None:
            error = sys.exc_info()[1]
            if error and caller.co_name == function and caller.co_filename.endswith(file):
                self._report(error)
                self.write_record()

        def replacement(*arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            quietly(report_if_fatal, sys._getframe(1).f_code)
            return result

        return named_like(original, replacement)

    def _report(self, error: BaseException) -> None:
        self._has_reported = True
        self._exit_file.append({"uncaught": _describe(error), "now": int(1000 * monotonic())})
        self._owes_record = not isinstance(error, KeyboardInterrupt)


def was_spawned() -> bool:
    with open("/proc/self/cmdline", "rb") as arguments:  # Python 3.7 has no sys.argv yet.
        return arguments.read().endswith(b"\0--multiprocessing-fork\0")


def _describe(error: BaseException) -> dict[str, Any]:
    """Describe an exception, and the first of those that led to it."""
    root = error
    for _ in range(_CHAINED):  # A chain can be a cycle.
        earlier = quietly(_earlier, root)
        if earlier is None:
            break
        root = earlier
    cause = None if root is error else _describe_one(root)
    return {**_describe_one(error), "cause": cause}


def _earlier(error: BaseException) -> BaseException | None:
    """Return the exception that led to this one. For a group, that is its first."""
    earlier: BaseException | None = error.__cause__
    if is_a(error, "BaseExceptionGroup"):
        earlier = tuple.__getitem__(object.__getattribute__(error, "exceptions"), 0)
    elif earlier is None and not error.__suppress_context__:
        earlier = error.__context__
    return earlier


def _describe_one(error: BaseException) -> dict[str, Any]:
    places, trace = [], error.__traceback__
    while trace is not None:
        code = trace.tb_frame.f_code
        places.append([code.co_filename, trace.tb_lineno or 0, code.co_name])
        trace = trace.tb_next
    error, inner_places, origin = quietly(shared_error, error) or (error, [], {})
    number = error.args[0] if is_a(error, "OSError") and len(error.args) > 1 else 0
    return {
        "type": type(error).__name__,
        "text": _shortened(quietly(_text, error) or ""),
        "frames": (places + inner_places)[::-1][:_FRAMES],
        "errno": number if type(number) is int else 0,
        **origin,
    }


def _shortened(text: str) -> str:
    """Keep a long text's start, and the last frames of a traceback in it: they lead to the cause.

    No source line is kept without its frame, by which the agent knows to mask it.
    """
    if len(text) <= _HEAD_CHARS + _TAIL_CHARS:
        return text
    frame_at = text.find('\n  File "', -_TAIL_CHARS)
    if frame_at < 0:
        frame_at = text.rfind('\n  File "', _HEAD_CHARS)
    return text[:_HEAD_CHARS] + (text[frame_at:][:_TAIL_CHARS] if frame_at > 0 else "")


def _text(error: BaseException) -> str:
    """Return the exception's text, or its plain arguments if that would run the job's own code."""
    if len(error.args) == 1 and is_a(error.args[0], "KeyErrorMessage"):  # torch's, from a worker.
        return str.__str__(error.args[0])
    code = getattr(type(error).__str__, "__code__", None)
    is_jobs = code and not any(folder in code.co_filename for folder in _LIBRARY_FOLDERS)
    if not is_jobs and (code or _is_plain(error.args)):
        return str(error)
    return ", ".join(
        _text(value) if issubclass(type(value), BaseException) else str(value)
        for value in error.args
        if issubclass(type(value), BaseException) or _is_plain(value)
    )


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    return (
        all(map(_is_plain, value)) if type(value) in (tuple, list) else type(value) in _PLAIN_TYPES
    )
