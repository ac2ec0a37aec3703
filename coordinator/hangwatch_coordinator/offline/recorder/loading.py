"""Turns the bytes of a Flight Recorder dump into plain data, and runs no code in doing so."""

import contextlib
import io
import json
import pickle
import re
import resource
from collections.abc import Iterator
from typing import Any

import psutil

from hangwatch_coordinator.offline.archives import Content
from hangwatch_coordinator.offline.errors import CutDump, NoDump

MOST_BYTES = 256 << 20
_MOST_LOADED_BYTES = 16 * MOST_BYTES
_PICKLE = re.compile(
    rb"\x80[\x02-\x05]|\([dl]p\d\n|[}\]]q[\0\1]|c[\w.]+\n[\w.]+\n(?:p\d\n|q[\0\1]|\([SV]|\)R)"
)
"""The protocols 0 and 1 have no mark, and start with a dict, a list or a name."""
_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"')
_FIELD = re.compile(rb"profiling_name|pg_config|pg_status")
_JSON_FIELD = re.compile(rb'"(?:%s)"\s*:' % _FIELD.pattern)


class _DataUnpickler(pickle.Unpickler):
    """Loads plain data only."""

    def find_class(self, module: str, name: str) -> Any:
        named = f"{module}.{name}"[:100]
        raise NoDump(f"it is a pickle that holds more than plain data ({named}), and is refused")


def may_be_dump(head: bytes) -> bool:
    """Return whether a file begins like a pickle, or like Flight Recorder's JSON."""
    return bool(_PICKLE.match(head) or (_JSON.match(head) and _JSON_FIELD.search(head)))


def load(content: Content) -> Any:
    """Return the plain data in a pickle or JSON, or raise DumpError."""
    if not _PICKLE.match(content.head):
        try:
            return json.loads(content.whole(MOST_BYTES))
        except (ValueError, RecursionError):
            raise CutDump("its Flight Recorder JSON is cut off or damaged") from None
    # Of another pickle, which may be huge, the start is enough to name what it holds.
    is_ours = _FIELD.search(content.head)
    data = content.whole(MOST_BYTES) if is_ours else content.head
    try:
        with _bounded_memory():
            return _DataUnpickler(io.BytesIO(data)).load()
    except NoDump:
        raise
    except Exception:  # The documentation of `pickle` gives no list.
        if is_ours:
            raise CutDump("its pickle is cut off or damaged") from None
        raise NoDump("it is a pickle, but not of Flight Recorder") from None


@contextlib.contextmanager
def _bounded_memory() -> Iterator[None]:
    """Limit the process's memory meanwhile: one damaged index in a pickle can ask for 64 GiB."""
    before = soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    bound = psutil.Process().memory_info().vms + _MOST_LOADED_BYTES
    if soft == resource.RLIM_INFINITY or soft > bound:
        resource.setrlimit(resource.RLIMIT_AS, (bound, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
