"""What the probe's parts share. None of it runs code of the job's."""

from __future__ import annotations

import _json
import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_MODULE = type(sys)
_GETTERS_IN_C = (type(type.__dict__["__dict__"]), type(vars(_MODULE)["__dict__"]))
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
    if type(value) is _MODULE:
        return value.__dict__
    for base in type(value).__mro__:
        getter = base.__dict__.get("__dict__")
        if type(getter) in _GETTERS_IN_C:  # A proxy may put a property of its own before it.
            return quietly(getter.__get__, value) or {}  # type: ignore[union-attr]
    return {}


def torch_folder() -> str:
    """Return the folder of torch's package with a slash, or one that no path begins with."""
    file = fields(sys.modules.get("torch")).get("__file__")
    return file.rpartition("/")[0] + "/" if type(file) is str else "\0"


def is_a(value: object, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(value).__mro__)


def subclasses(base: type) -> list[type]:
    children: list[type] = type.__subclasses__(base)
    return [each for child in children for each in (child, *subclasses(child))]


def instances(classes: list[type]) -> list[Any]:
    return [value for value in gc.get_referrers(*classes) if type(value) in classes]
