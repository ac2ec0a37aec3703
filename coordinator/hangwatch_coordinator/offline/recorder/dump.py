"""One rank's Flight Recorder dump, in the same form for every release since torch 2.2.

2.2 writes a bare list of entries. 2.3 adds the groups' members, and 2.4 their names, the types of
tensors and separate numbers for sends and receives. From 2.15 a hook on the process group records
for gloo, the rewritten NCCL backend and any other, in the same fields.
"""

import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from hangwatch_coordinator.model.records import Call, CallHistory
from hangwatch_coordinator.model.stacks import STANDARD_LIBRARY, Stack
from hangwatch_coordinator.offline.errors import DumpError, NoDump
from hangwatch_coordinator.offline.naming import spelled_rank, stem_of
from hangwatch_coordinator.offline.source_code import Place, SourceCode
from hangwatch_proto import limits
from hangwatch_proto.recorder_entries import Entry, dtype_name, settle_stream_entries

UNKNOWN_DTYPE = "element"
_MOST_ENTRIES = 1 << 20
_MOST_TENSORS, _MOST_DIMENSIONS = 4096, 64
_NAME = slice(200)
_USUAL_TIMEOUT_MS = 600_000
_HOST_BACKENDS = ("gloo", "mpi")
"""These wait on the host even for tensors that are on a device."""
_DEVICE_THREAD = "pt_autograd_"
_JUNK = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True, slots=True)
class DumpedGroup:
    """A process group, as one dump describes it."""

    name: str
    backend: str
    description: str
    members: tuple[int, ...]
    """In the group's own order. Empty if the dump does not say."""
    on_stream: bool
    """Its backend queues calls on a device stream, and returns before they finish."""


@dataclass(eq=False)
class RecorderDump:
    """The groups and last calls of one rank."""

    file: str
    rank: int
    groups: list[DumpedGroup]
    history: CallHistory
    unfinished: list[int]
    first_call_at: float
    last_call_at: float
    """In Unix time, of the calls that it holds."""
    timeout_s: float
    last_members: tuple[int, ...]
    """gloo lists only the members of the group that was made last, and none if all ranks are."""
    hides_transfers: bool
    """It has made sends or receives that left no entry, as on gloo before torch 2.15."""
    may_have_failed: bool
    """Its last call counts as finished, but its backend records a failed call in the same way."""


class DumpReader:
    """Reads dumps. What is equal in them is one object, which is what lets thousands fit."""

    def __init__(self, source: SourceCode) -> None:
        self._source = source
        self._stacks: dict[tuple[Place, ...], Stack | None] = {}
        self._backward_places: dict[frozenset[Stack], tuple[Place, ...]] = {}
        self._members: dict[str, tuple[int, ...]] = {}
        self._histories: dict[tuple[object, ...], CallHistory] = {}

    def read(self, file: str, data: Any) -> RecorderDump:
        if isinstance(data, list) and all(isinstance(e, dict) and "seq_id" in e for e in data[:1]):
            data = {"entries": data, "version": "1"} if data else None
        if not isinstance(data, dict) or not {"entries", "pg_config", "pg_status"} & data.keys():
            raise NoDump("it is data, but no Flight Recorder dump")
        version = data.get("version", "2")
        if not isinstance(version, str) or version.partition(".")[0] not in ("1", "2"):
            raise DumpError("it is a Flight Recorder dump of a version that is not known")
        try:
            return self._dump(file, data)
        except _JUNK:
            raise DumpError("a field of its Flight Recorder dump is missing or wrong") from None

    def _dump(self, file: str, data: dict[str, Any]) -> RecorderDump:
        raw = data.get("entries") or []
        if len(raw) > _MOST_ENTRIES:
            raise DumpError(f"it is over the limit of {_MOST_ENTRIES:,} entries")
        rank, sites = _rank_in(file), list[Stack | None]()
        by_group: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        streamed, first_call_at = _stream_backends(raw), _created_ns(raw[0] if raw else {}) / 1e9
        entries = self._entries(raw, sites, streamed)
        for entry in self._with_backward_calls(entries, sites, first_call_at):
            by_group[entry.group, _backend(entry.name)].append(entry)
        status = (data.get("pg_status") or {}).items()
        completed = {str(n): int(each["last_completed_collective"]) for n, each in status}
        if not raw and (not data.get("pg_config") or max(completed.values(), default=0) > 0):
            raise NoDump("Flight Recorder was off. TORCH_NCCL_TRACE_BUFFER_SIZE=2000 turns it on")
        groups = self._groups(data.get("pg_config") or {}, list(by_group), streamed)
        calls: list[tuple[Entry, int]] = []
        for index, group in enumerate(groups):
            entries = by_group[group.name, group.backend]
            # A group that is destroyed and made again takes its old name, and starts counting anew.
            entries = [entry for entry in entries if entry.group_number == entries[-1].group_number]
            if group.on_stream and entries:
                entries = settle_stream_entries(entries, {} if _is_from_hook(raw[0]) else completed)
            calls += [(entry, index) for entry in entries]
        calls.sort(key=lambda pair: pair[0].created_ns)
        last = raw[-1] if raw else {}
        is_on_host = bool(raw) and _backend(last["profiling_name"]) not in streamed
        return RecorderDump(
            file,
            rank,
            groups,
            self._history(calls, groups, sites),
            [position for position, (entry, _) in enumerate(calls) if not entry.is_finished],
            first_call_at,
            _created_ns(last) / 1e9,
            float(last.get("timeout_ms") or _USUAL_TIMEOUT_MS) / 1000,
            self._members_of((data.get("pg_config") or {}).get("", [])),
            is_on_host and last["op_id"] > last["collective_seq_id"] + last["p2p_seq_id"],
            is_on_host and bool(last["retired"]) and last["state"] != "completed",
        )

    def _entries(
        self, raw: list[Any], sites: list[Stack | None], streamed: set[str]
    ) -> list[Entry]:
        """`sites` is filled with the stacks that the entries refer to."""
        numbers: dict[tuple[int, ...], int] = {}
        entries = []
        first: dict[str, Any] = next((each for each in raw if not _is_on_device_thread(each)), {})
        for each in raw:
            # A pickle has one object for each distinct frame, which spares comparing their text.
            frames = (each.get("frames") or ())[: limits.FRAMES_PER_STACK]
            site = numbers.setdefault(tuple(map(id, frames)), len(numbers))
            if site == len(sites):
                sites.append(self._stack(tuple(map(_place, frames)), _created_ns(raw[0]) / 1e9))
            name, number = each["profiling_name"][_NAME], int(each["pg_id"])
            # The hook gives the tensor of a recv only as its output.
            side = "output" if each.get("is_p2p") and not each["input_sizes"] else "input"
            sizes = each[f"{side}_sizes"][:_MOST_TENSORS]
            dtype = (each.get(f"{side}_dtypes") or [UNKNOWN_DTYPE])[0] if sizes else ""
            # ProcessGroupNCCL also retires a call that has failed. Some backends that wait on the
            # host mark none as completed.
            is_finished = _backend(name) not in streamed and each["retired"]
            entries.append(
                Entry(
                    each["process_group"][0][_NAME] if "process_group" in each else str(number),
                    number,
                    name,
                    int(each["seq_id" if "seq_id" in each else "collective_seq_id"]),
                    int(each.get("p2p_seq_id", 0)),
                    sum([math.prod(map(int, size[:_MOST_DIMENSIONS])) for size in sizes]),
                    dtype[_NAME],
                    site,
                    _thread(each, sites[site], first),
                    is_finished or each["state"] == "completed",
                    _created_ns(each),
                )
            )
        return entries

    def _with_backward_calls(
        self, entries: list[Entry], sites: list[Stack | None], ran_at: float
    ) -> list[Entry]:
        """Gives the calls of autograd's threads to the training thread, under its `backward()`."""
        of_backward = {entry.site for entry in entries if entry.is_from_backward}
        if not of_backward:
            return entries
        others = [entry for entry in entries if not entry.is_from_backward]
        threads = Counter(entry.thread for entry in others)
        thread = "" if "" in threads or not threads else threads.most_common(1)[0][0]
        stacks = frozenset(filter(None, (sites[e.site] for e in others if e.thread == thread)))
        if stacks not in self._backward_places:
            visited = sorted(map(_places_of, stacks))
            self._backward_places[stacks] = tuple(self._source.backward_places(visited, ran_at))
        new_sites = {}
        for site in of_backward:
            new_sites[site] = len(sites)
            places = _places_of(sites[site]) + self._backward_places[stacks]
            sites.append(self._stack(places, ran_at))
        return [
            each._replace(site=new_sites[each.site], thread=thread)
            if each.is_from_backward
            else each
            for each in entries
        ]

    def _stack(self, places: tuple[Place, ...], ran_at: float) -> Stack | None:
        if places not in self._stacks:
            self._stacks[places] = Stack(self._source.frames(places, ran_at)) if places else None
        return self._stacks[places]

    def _groups(
        self, config: dict[Any, Any], used: list[tuple[str, str]], streamed: set[str]
    ) -> list[DumpedGroup]:
        described = {str(name)[_NAME]: each for name, each in config.items() if name != ""}
        backend = used[0][1] if used else "nccl"
        keys = {(name, backend) for name in described.keys() - dict(used).keys()}.union(used)
        if len(keys) > limits.GROUPS_PER_RECORD:
            raise DumpError(f"it is over the limit of {limits.GROUPS_PER_RECORD:,} groups")
        groups = []
        for name, backend in sorted(keys):
            each = described.get(name, [])
            text = _text(each.get("desc", "")) if isinstance(each, dict) else ""
            description = "" if text == "undefined" else text
            members, on_stream = self._members_of(each), backend in streamed or not used
            groups.append(DumpedGroup(_text(name), backend, description, members, on_stream))
        return groups

    def _members_of(self, config: Any) -> tuple[int, ...]:
        ranks = config["ranks"] if isinstance(config, dict) else config
        text = ranks if isinstance(ranks, str) else json.dumps(list(map(int, ranks)))
        if text not in self._members:
            members = self._members[text] = tuple(map(int, json.loads(text)))
            if not all(0 <= member < limits.WORLD_SIZE for member in members):
                raise ValueError
        return self._members[text]

    def _history(
        self, calls: list[tuple[Entry, int]], groups: list[DumpedGroup], sites: list[Stack | None]
    ) -> CallHistory:
        kinds: dict[Call, int] = {}
        seen: dict[tuple[object, ...], tuple[int, bool]] = {}
        numbers, sequences = [], []
        for entry, index in calls:
            key = index, entry.name, entry.elements, entry.dtype, entry.site, entry.thread
            if key not in seen:
                call = _call(entry, index, groups[index], sites[entry.site])
                seen[key] = kinds.setdefault(call, len(kinds)), call.is_p2p
            number, is_p2p = seen[key]
            numbers.append(number)
            sequences.append(entry.p2p_sequence if is_p2p else entry.sequence)
        content = tuple(kinds), tuple(numbers), tuple(sequences)
        return self._histories.setdefault(content, CallHistory(*content))


def _place(frame: dict[str, Any]) -> Place:
    return _text(frame["filename"]), int(frame["line"]) % (1 << 32), _text(frame["name"])


def _places_of(stack: Stack | None) -> tuple[Place, ...]:
    return tuple((each.file, each.line, each.function) for each in stack.frames) if stack else ()


def _call(entry: Entry, index: int, group: DumpedGroup, site: Stack | None) -> Call:
    operation, peer = _text(entry.operation), entry.peer_in_group
    size = (0, "") if operation == "barrier" else (entry.elements, dtype_name(_text(entry.dtype)))
    peer = group.members[peer] if peer is not None and peer < len(group.members) else None
    return Call(index, operation, *size, site, entry.thread, entry.is_p2p, peer)


def _thread(entry: dict[str, Any], site: Stack | None, first: dict[str, Any]) -> str:
    """Empty for the main thread. A dump lacks Python's names, so its function stands in."""
    if _is_on_device_thread(entry):
        return _text(entry["thread_name"])
    if site is None:
        is_other = entry.get("thread_id") != first.get("thread_id")
        return _text(entry.get("thread_name") or "unnamed") if is_other else ""
    if not site.frames[-1].file.endswith("/threading.py"):
        return ""
    own = (frame for frame in reversed(site.frames) if frame.location.package != STANDARD_LIBRARY)
    return next(own, site.frames[0]).function


def _is_on_device_thread(entry: dict[str, Any]) -> bool:
    """Whether it was made on the thread that autograd keeps for a device."""
    return (entry.get("thread_name") or "").startswith(_DEVICE_THREAD)


def _is_from_hook(entry: dict[str, Any]) -> bool:
    """The hook numbers operations from 0. Its `pg_status` holds those numbers, of all backends."""
    return "p2p_seq_id" in entry and bool(
        entry["op_id"] < entry["collective_seq_id"] + entry["p2p_seq_id"]
    )


def _rank_in(file: str) -> int:
    """The dump itself does not say."""
    path = PurePath(file)
    numbers = re.findall(r"\d{1,7}", stem_of(path))
    for rank in (spelled_rank(path), *map(int, numbers[-1:])):
        if rank is not None and rank < limits.WORLD_SIZE:
            return rank
    raise DumpError(
        "it is a Flight Recorder dump, but its name has no rank. Name it as torch does, such as "
        "comm_lib_trace_rank_3"
    )


def _stream_backends(raw: list[Any]) -> set[str]:
    """Returns the backends that queue their calls on a device stream.

    No field says so. The vendors' libraries do (NCCL, XCCL, HCCL), and so does another backend
    that is called from autograd's thread for a device, unless it is known to wait on the host.
    """
    callers = {(each["profiling_name"][_NAME], _is_on_device_thread(each)) for each in raw}
    return {
        backend
        for name, is_for_device in callers
        if "ccl" in (backend := _backend(name)) or (is_for_device and backend not in _HOST_BACKENDS)
    }


def _backend(profiling_name: str) -> str:
    backend, found, _ = profiling_name.partition(":")
    return backend if found else "nccl"


def _created_ns(entry: dict[str, Any]) -> int:
    return int(entry.get("time_created_ns") or int(entry.get("time_created_us", 0)) * 1000)


def _text(value: str) -> str:
    return value[: limits.TEXT_CHARS].encode(errors="replace").decode()
