"""Parses the JSON that `py-spy dump --json` prints: a list with an object for each thread."""

from functools import lru_cache
from typing import Any, NamedTuple

from hangwatch_proto.formats.values import JUNK, FormatError, Place, clean, place_of, shorten

_LONGEST_INTEGER = 18
"""In characters. A longer one counts no steps, and may not fit the protocol."""


class Frame(NamedTuple):
    """One call on a stack. The text of its locals is dropped, since it may hold secrets."""

    place: Place
    short_file: str
    """The path as py-spy's text form spells it."""
    integers: dict[str, int]
    objects: dict[str, int]
    """The addresses of the locals that py-spy shows as `<Type at 0x…>`."""
    hashes: dict[str, int]
    """Hashes of the text of the locals that are not integers."""


class Thread(NamedTuple):
    """One Python thread, with its frames from the innermost outwards."""

    pid: int
    os_id: int
    """0 before Python 3.11, unless py-spy has paused the process."""
    handle: int
    """Its `pthread_t`."""
    name: str
    is_active: bool
    """It is on a processor. py-spy also says so of a thread whose `os_id` it cannot find."""
    frames: list[Frame]


def is_thread(value: Any) -> bool:
    """Return whether a JSON value is one of py-spy's threads, whole or not."""
    return (
        isinstance(value, dict)
        and "thread_id" in value
        and ("frames" in value or "owns_gil" in value)
    )


def read_thread(fields: Any) -> Thread:
    """Return the thread that a JSON object describes, or raise FormatError."""
    try:
        if not isinstance(fields.get("frames"), list):
            raise FormatError("a thread in its JSON has no list of `frames`")
        return Thread(
            _number(fields.get("pid", 0), "pid"),
            _number(fields.get("os_thread_id") or 0, "os_thread_id") % (1 << 32),
            _number(fields.get("thread_id", 0), "thread_id"),
            clean(fields.get("thread_name") or ""),
            fields.get("active") is not False,
            [_frame(frame) for frame in shorten(fields["frames"])],
        )
    except FormatError:
        raise
    except JUNK:
        raise FormatError("a field in its JSON is not of the type that py-spy writes") from None


def bare_function(name: str) -> str:
    """Return a Python function's name without its class, which py-spy adds from Python 3.11."""
    return name.rpartition(".")[2]


def integer_in(text: str) -> int | None:
    """Return the value of a local from the text that py-spy shows, if it is an integer."""
    is_integer = len(text) <= _LONGEST_INTEGER and text.removeprefix("-").isdecimal()
    return int(text) if is_integer else None


def _frame(fields: dict[str, Any]) -> Frame:
    integers, objects, hashes = {}, {}, {}
    for local in fields.get("locals") or ():
        name, text = _local_name(local["name"]), local.get("repr") or ""
        if (value := integer_in(text)) is not None:
            integers[name] = value
            continue
        hashes[name] = hash(text)
        if text.startswith("<"):
            objects[name] = int(local.get("addr", 0))
    get = fields.get
    place, short_file = _place(
        get("filename"), get("line", 0), get("name"), bool(get("module")), get("short_filename")
    )
    return Frame(place, short_file, integers, objects, hashes)


# The ranks of a job, and each of its readings, repeat the same few hundred frames and names.
_local_name = lru_cache(maxsize=1 << 11)(clean)


@lru_cache(maxsize=1 << 11)
def _place(
    file: str | None, line: Any, function: str | None, is_native: bool, short_file: str | None
) -> tuple[Place, str]:
    if file is None or function is None:
        raise FormatError("a frame in its JSON lacks its `name` or `filename`")
    function = function if is_native else bare_function(function)
    return place_of(file, _number(line, "line"), function), clean(short_file or file)


def _number(value: Any, name: str) -> int:
    if isinstance(value, float) and value.is_integer():  # jq writes large numbers so.
        value = int(value)
    if not isinstance(value, int) or abs(value) >= 1 << 64:
        raise FormatError(f"`{name}` in its JSON is not a whole number, as py-spy writes it")
    return max(0, value)
