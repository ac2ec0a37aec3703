"""What the probe's parts share. None of it runs code of the job's."""

from __future__ import annotations

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_make_encoder: Any = _json.make_encoder
_encode = _make_encoder(
    None, lambda _: None, _json.encode_basestring_ascii, None, ":", ",", False, True, True
)


def quietly(action: Callable[..., Any], *arguments: Any) -> Any:
    """Return the action's result, or None if it fails.

    This is for failures that are expected. One that costs evidence goes through `failures.noting`.
    """
    try:
        return action(*arguments)
    except Exception:
        return None


def named_like(original: Any, function: Callable[..., Any]) -> Any:
    """Give `function` the names of the one that it replaces, so that it can still be pickled."""
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(function, name, getattr(original, name, ""))
    return function


def json_line(message: dict[str, Any]) -> bytes:
    """Encode a message without `json`, whose import would add 10 ms to every Python's start."""
    return "".join(_encode(message, 0)).encode() + b"\n"


def stat_fields(process: int | str) -> list[bytes]:
    """Return the fields of /proc/PID/stat that come after the process's name."""
    with open(f"/proc/{process}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()


def fields(value: object) -> dict[str, Any]:
    """Return an object's own attributes, without running its properties or `__getattr__`."""
    try:
        return object.__getattribute__(value, "__dict__") or {}
    except Exception:
        return {}


def is_a(value: object, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(value).__mro__)
