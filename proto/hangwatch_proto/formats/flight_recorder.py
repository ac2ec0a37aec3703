"""Parses Flight Recorder's entries and groups, alike for every backend and release of torch.

torch 2.2 writes a bare list of entries. 2.3 adds the groups' members, and 2.4 their names, the
types of tensors and separate numbers for sends and receives. From 2.15 a hook on the process group
records for gloo, the rewritten NCCL backend and any other, in the same fields.

`analyze` starts from a whole dump, with `read_entry`. The probe can import nothing, and the agent
must not unpickle what a job sends, so the probe copies the fields of each `Entry` into a row.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hangwatch_proto.formats.values import clean
from hangwatch_proto.training_thread import ThreadSigns, pick_training_thread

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
_MOST_TENSORS, _MOST_DIMENSIONS, _NAME_CHARS = 4096, 64, 200
_AUTOGRAD_THREAD = "pt_autograd"
_HOST_BACKENDS = ("gloo", "mpi")
"""These wait on the host even for tensors that are on a device."""

UNKNOWN_DTYPE = "element"
"""Stands for the type of a tensor where only its size is known."""

BACKWARD_FRAME = ("/torch/autograd/__init__.py", 0, "backward")
"""The file, line and function that stand for `backward()` in the site of a call that it made."""


class Entry(NamedTuple):
    """One recorded call. Its fields are in the order in which the probe sends them."""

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
    def size(self) -> tuple[int, str]:
        """The number and type of its elements. A barrier has none, whatever its backend sends."""
        return (0, "") if self.operation == "barrier" else (self.elements, dtype_name(self.dtype))

    @property
    def backend(self) -> str:
        """The backend that recorded it. Old releases record only for NCCL, and do not name it."""
        backend, found, _ = self.name.partition(":")
        return backend if found else "nccl"

    @property
    def is_p2p(self) -> bool:
        return self.operation in ("send", "recv")

    @property
    def is_from_backward(self) -> bool:
        """Whether it was made on one of autograd's threads, which act for `backward()`."""
        return self.thread.startswith(_AUTOGRAD_THREAD)

    @property
    def peer_in_group(self) -> int | None:
        """The rank at the other end, from a name such as "send 0->1" or "recv 1<-0"."""
        found = _POINT_TO_POINT.match(self.name.rpartition(":")[2])
        return int(found[2]) if found and found[2] else None


def read_entry(fields: Mapping[str, Any], site: int) -> Entry:
    """Return the entry that an object in a dump's `entries` describes. It may raise any of JUNK.

    `site` is the caller's number for its `frames`. It is finished only if its state says so.
    """
    number = int(fields["pg_id"])
    # The hook gives the tensor of a recv only as its output.
    side = "output" if fields.get("is_p2p") and not fields["input_sizes"] else "input"
    sizes = fields[f"{side}_sizes"][:_MOST_TENSORS]
    return Entry(
        _name(fields["process_group"][0]) if "process_group" in fields else str(number),
        number,
        _name(fields["profiling_name"]),
        int(fields["seq_id" if "seq_id" in fields else "collective_seq_id"]),
        int(fields.get("p2p_seq_id", 0)),
        sum([math.prod(map(int, size[:_MOST_DIMENSIONS])) for size in sizes]),
        _name((fields.get(f"{side}_dtypes") or [UNKNOWN_DTYPE])[0]) if sizes else "",
        site,
        _name(fields.get("thread_name") or ""),
        fields["state"] == "completed",
        int(fields.get("time_created_ns") or int(fields.get("time_created_us", 0)) * 1000),
    )


def is_from_hook(fields: Mapping[str, Any]) -> bool:
    """Return whether the hook on the process group made an entry, and not a backend itself.

    The hook numbers operations from 0. Its `pg_status` holds those numbers, of all backends.
    """
    return "p2p_seq_id" in fields and bool(
        fields["op_id"] < fields["collective_seq_id"] + fields["p2p_seq_id"]
    )


def stream_backends(entries: Iterable[Entry]) -> set[str]:
    """Return the backends that queue their calls on a device stream.

    No field says so. The vendors' libraries do (NCCL, XCCL, HCCL), and so does another backend
    that is called from autograd's thread for a device, unless it is known to wait on the host.
    """
    callers = {(entry.backend, entry.is_from_backward) for entry in entries}
    return {
        backend
        for backend, is_for_device in callers
        if "ccl" in backend or (is_for_device and backend not in _HOST_BACKENDS)
    }


@functools.lru_cache(maxsize=256)
def operation_name(profiling_name: str) -> str:
    """Return the operation in one spelling: "all_gather" for "nccl:_all_gather_base"."""
    name = profiling_name.rpartition(":")[2].lower()
    if found := _POINT_TO_POINT.match(name):
        return found[1]
    letters = name.replace("_", "")
    return next((known for known in _OPERATIONS if known.replace("_", "") in letters), name)


def dtype_name(dtype: str) -> str:
    """Return a tensor's type in one spelling: "float" for "Float" and for "torch.float32"."""
    name = dtype.lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def group_description(text: str) -> str:
    """Return what a job has said of a process group, which is empty if it said nothing."""
    return "" if text == "undefined" else _name(text)


def member_runs(ranks: Iterable[int]) -> tuple[range, ...]:
    """Return a group's ranks in ascending order, as few ranges with a constant stride each."""
    runs: list[range] = []
    for rank in sorted(set(ranks)):
        last = runs[-1] if runs else None
        if last and (len(last) == 1 or rank == last[-1] + last.step):
            runs[-1] = range(last[0], rank + 1, rank - last[-1])
        else:
            runs.append(range(rank, rank + 1))
    return tuple(runs)


def thread_of_backward(callers: Iterable[str], guess: str = "") -> str:
    """Return the name of the thread for which autograd's threads made their calls.

    `callers` has the thread of each other call. The guess yields if only others have made calls.
    """
    counts = Counter(callers)

    def signs(name: str, _stacks: object) -> ThreadSigns:
        return ThreadSigns(trains=name in counts, is_main=name == guess, weight=(counts[name],))

    return pick_training_thread([guess, *counts], lambda _: (), signs)


def calls_on_group(
    entries: list[Entry], completed: Mapping[str, int], *, on_stream: bool
) -> list[Entry]:
    """Return one group's entries with one for each call, and with finished calls marked so.

    `completed` has the number of each group's last completed work, by `group_number`.
    """
    # A group that is destroyed and made again takes its old name, and starts counting anew.
    entries = [entry for entry in entries if entry.group_number == entries[-1].group_number]
    return _settle_stream_entries(entries, completed) if on_stream else entries


def _name(text: str) -> str:
    return clean(text[:_NAME_CHARS])


def _settle_stream_entries(entries: list[Entry], completed: Mapping[str, int]) -> list[Entry]:
    """A backend on a stream may note the ends of calls late and out of order.

    The parts of a coalesced call may never retire: an entry without inputs follows them, and does.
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
