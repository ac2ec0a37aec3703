"""Turns Flight Recorder's entries into the protocol's calls, alike for every backend and release.

The agent reads entries from a probe, and `analyze` from saved dumps.
"""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

_POINT_TO_POINT = re.compile(r"(send|recv)\D*(?:\d+(?:->|<-)(\d+))?", re.IGNORECASE)
_OPERATIONS = (
    "barrier", "reduce_scatter", "all_reduce", "all_gather", "all_to_all", "broadcast", "gather",
    "scatter", "reduce",
)  # fmt: skip
"""A name stands for the first of these that it contains: NCCL's barrier is "all_reduce_barrier"."""
_DTYPES = {
    "float16": "half", "float32": "float", "float64": "double", "uint8": "byte", "int8": "char",
    "int16": "short", "int32": "int", "int64": "long", "complex64": "complexfloat",
    "complex128": "complexdouble",
}  # fmt: skip
_MOST_ELEMENTS = (1 << 63) - 1

BACKWARD_FRAME = ("/torch/autograd/__init__.py", 0, "backward")
"""The file, line and function that stand for `backward()` in the site of a call that it made."""


class Entry(NamedTuple):
    """One entry, in the order in which the probe sends its fields."""

    group: str
    group_number: int
    """Local to the process. A group that was destroyed and made again has a new one."""
    name: str
    sequence: int
    p2p_sequence: int
    elements: int
    dtype: str
    site: int
    thread: str
    is_finished: bool
    created_ns: int

    @property
    def operation(self) -> str:
        return operation_name(self.name)

    @property
    def is_p2p(self) -> bool:
        return self.operation in ("send", "recv")

    @property
    def is_from_backward(self) -> bool:
        """Whether it was made on one of autograd's threads, which act for `backward()`."""
        return self.thread.startswith("pt_autograd")

    @property
    def peer_in_group(self) -> int | None:
        """The rank at the other end, from a name such as "send 0->1" or "recv 1<-0"."""
        found = _POINT_TO_POINT.match(self.name.rpartition(":")[2])
        return int(found[2]) if found and found[2] else None


@functools.lru_cache(maxsize=256)
def operation_name(profiling_name: str) -> str:
    name = profiling_name.rpartition(":")[2].lower()
    if found := _POINT_TO_POINT.match(name):
        return found[1]
    letters = name.replace("_", "")
    return next((known for known in _OPERATIONS if known.replace("_", "") in letters), name)


def dtype_name(dtype: str) -> str:
    name = dtype.lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def settle_stream_entries(entries: list[Entry], completed: Mapping[str, int]) -> list[Entry]:
    """Return one group's entries with one for each call, and with finished calls marked so.

    This is for a backend that queues its calls on a stream. It may note their ends late and out of
    order. The parts of a coalesced call may never retire: an entry without inputs follows them, and
    does.
    """
    settled: list[Entry] = []
    for entry in entries:
        if entry.name.endswith("coalesced") and not entry.dtype:
            batch = _pop_batch(settled, entry)
            # A coalesced collective may have no parts. The oldest entry may have lost its parts.
            settled += _close_batch(batch, entry) if batch or not settled else [entry]
        else:
            settled.append(entry)
    # Collectives finish in order. The count of completed work also takes numbers of send and recv.
    last = max((e.sequence for e in settled if e.is_finished and not e.is_p2p), default=-1)
    if settled and not any(entry.p2p_sequence for entry in entries):
        last = max(last, int(completed.get(str(settled[0].group_number), -1)))
    return [
        entry._replace(is_finished=True) if entry.sequence <= last and not entry.is_p2p else entry
        for entry in settled
    ]


def _pop_batch(entries: list[Entry], closing: Entry) -> list[Entry]:
    start, numbers = len(entries), (closing.sequence, closing.p2p_sequence)
    while start and (entries[start - 1].sequence, entries[start - 1].p2p_sequence) == numbers:
        start -= 1
    batch, entries[start:] = entries[start:], []
    return batch


def _close_batch(batch: list[Entry], closing: Entry) -> list[Entry]:
    calls = [entry._replace(is_finished=closing.is_finished) for entry in batch if entry.is_p2p]
    if parts := [entry for entry in batch if not entry.is_p2p]:
        merged = parts[0]._replace(
            name=parts[0].name if closing.operation == "coalesced" else closing.name,
            elements=min(sum(part.elements for part in parts), _MOST_ELEMENTS),
            is_finished=closing.is_finished,
        )
        calls.append(merged)
    return calls
