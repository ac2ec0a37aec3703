"""What the probe's parts share. None of it runs code of the job's."""

from __future__ import annotations

import _json
import gc
import sys
from _operator import methodcaller
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable


def quietly(action: Callable[..., Any], *arguments: Any) -> Any:
    """The action's result, or None if it fails."""
    try:
        return action(*arguments)
    except Exception:
        return None


def named_like(original: Any, replacement: Callable[..., Any]) -> Any:
    """A function to put in the place of `original`. It can still be pickled by that name."""

    def function(*arguments: Any, **options: Any) -> Any:
        return replacement(*arguments, **options)

    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(function, name, getattr(original, name, ""))
    return function


def json_line(message: dict[str, Any]) -> bytes:
    """Importing json would add some 10 ms to the start of every Python process in the job."""
    make_encoder: Any = _json.make_encoder
    encode = make_encoder(
        None, lambda _: None, _json.encode_basestring_ascii, None, ":", ",", False, True, True
    )
    return "".join(encode(message, 0)).encode() + b"\n"


def stat_fields(process: int | str) -> list[bytes]:
    """Those after the process's name."""
    with open(f"/proc/{process}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()


def fields(value: object) -> dict[str, Any]:
    """An object's own attributes, without going through its properties or `__getattr__`."""
    return quietly(object.__getattribute__, value, "__dict__") or {}


def is_a(value: object, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(value).__mro__)


def innermost_frames() -> dict[int, FrameType]:
    """Of every other thread.

    This thread's frames would make a reference cycle with any variable that holds the result. The
    job's frames, and all their values, would then stay alive until the next garbage collection.
    """
    frames = _current_frames()
    del frames[get_ident()]
    return frames


def _current_frames() -> dict[int, FrameType]:
    """Early releases of Python 3.11 deadlock if the garbage collector runs inside this call.

    `map` makes its three calls with no bytecode between them. So no thread of the job runs, or
    forks, while the collector is off.
    """
    if not ((3, 11) <= sys.version_info < (3, 11, 8) and gc.isenabled()):
        return sys._current_frames()
    calls = (gc.disable, sys._current_frames, gc.enable)
    try:
        frames: dict[int, FrameType] = list(map(methodcaller("__call__"), calls))[1]
    except BaseException:
        gc.enable()
        raise
    return frames


def stacks() -> dict[int, list[FrameType]]:
    """The frames of every other thread, innermost first.

    Before Python 3.13, reading `f_locals` keeps a frame's present values alive until it returns,
    so callers read it only where the frame's code shows that it matters.
    """
    return {thread: job_frames(innermost) for thread, innermost in innermost_frames().items()}


def job_frames(frame: FrameType | None) -> list[FrameType]:
    """This frame and its callers, less the probe's own."""
    frames = []
    while frame is not None:
        if frame.f_globals.get("__package__") != __package__:
            frames.append(frame)
        frame = frame.f_back
    return frames


def place(frame: FrameType) -> tuple[str, int, str]:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
