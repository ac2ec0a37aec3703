"""Decodes a rank's record: its process groups and last collectives, read from Flight Recorder."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

from hangwatch_agent.base.frames import RawFrame
from hangwatch_agent.probe import values
from hangwatch_proto import limits
from hangwatch_proto.formats import flight_recorder
from hangwatch_proto.formats.flight_recorder import (
    Entry,
    dtype_name,
    group_description,
    operation_name,
)
from hangwatch_proto.formats.values import shorten

_KEPT_CALLS = 2000
_MAX_ENTRIES = 8000
_MAX_RUNS = 1 << 16
_MAX_SITES = 512
_MAX_SITE_FRAMES = 20_000
_MAX_DEFINITIONS = 8
_MAX_PRESENT_CALLS = 64
_BATCH = "batch_isend_irecv"

_Checks = tuple[Callable[[Any], Any], ...]


class TooLarge(ValueError):
    """A record that is over a limit. The message names it."""


class Group(NamedTuple):
    """A process group, with one of its backends. watch.proto explains the fields."""

    name: str
    description: str
    members: tuple[range, ...]
    """Global ranks, ascending."""
    backend: str
    has_calls: bool = False
    own_rank: int | None = None
    on_stream: bool = False
    needs_all_ranks: bool = False
    store_host: str = ""
    store_port: int = 0


class CallKind(NamedTuple):
    """What is equal in a call that a rank makes again and again."""

    group: int
    """An index into the record's groups."""
    operation: str
    elements: int
    dtype: str
    site: int | None
    """An index into the record's sites."""
    thread: str
    is_p2p: bool
    peer: int | None
    is_connecting: bool = False
    """The call still waits for its communicator to be made."""
    is_from_backward: bool = False
    """Autograd made the call, so its site lacks the frames of whoever called `backward()`."""


class Call(NamedTuple):
    """One collective, send or recv."""

    kind: CallKind
    sequence: int
    is_finished: bool


class SyncedValue(NamedTuple):
    """A value that a framework reduces across ranks. watch.proto explains the fields."""

    library: str
    key: str
    hook: str
    is_current: bool
    site: RawFrame | None
    definitions: list[RawFrame]
    """Without a site: the first lines of the job's functions that may have logged it."""


@dataclass(frozen=True, eq=False)
class Record:
    """A rank's process groups and its last calls on them, the oldest first."""

    groups: list[Group]
    calls: list[Call]
    sites: dict[int, list[RawFrame]]
    synced: list[SyncedValue]
    joining: Group | None
    depends_on_stack: bool
    """Some of it was read from frames, and holds only while the rank stays in them."""
    creation_count: int = 0
    training_stack: Sequence[RawFrame] = ()
    """Where the thread that calls `backward()` stood."""
    issued: int = 0
    bypass: Sequence[RawFrame] = ()
    """The frames that run a model whose DDP wrapper has never been called."""
    has_started_call: bool = False

    @property
    def has_calls(self) -> bool:
        return any(group.has_calls for group in self.groups)


def decode_record(fields: dict[str, Any]) -> Record:
    """Return the record in a probe's message. One that is damaged or too large raises JUNK."""
    table = _GroupTable(fields["groups"], recorded=fields["recorders"].keys())
    timed = [
        pair
        for backend, recorder in fields["recorders"].items()
        for pair in _recorded_calls(table, backend, recorder)
    ]
    timed.sort(key=lambda pair: pair[0])
    training = fields["training"]
    recorded = _for_training_thread([call for _, call in timed], values.name(training["thread"]))
    calls = recorded
    for present in fields["present"][:_MAX_PRESENT_CALLS]:
        if kind := _present_kind(table, present):
            calls = _with_present_call(calls, table, kind)
    has_present_call, calls = calls != recorded, _newest(calls)
    training_frames = shorten(fields["sites"][values.number(training["site"])])
    sites = _sites(calls, fields["sites"], fields["frames"])
    synced = sorted(enumerate(fields["synced"]), key=lambda pair: not pair[1]["is_current"])
    joining = fields["joining"] and _joining(fields["joining"])
    return Record(
        table.groups,
        [c if c.kind.site in sites else c._replace(kind=c.kind._replace(site=None)) for c in calls],
        sites,
        [_synced(value) for _, value in sorted(synced[: limits.SYNCED_VALUES_PER_RECORD])],
        joining or None,
        depends_on_stack=bool(has_present_call or joining or not table.groups),
        creation_count=values.number(fields["creation_count"], 1 << 32),
        training_stack=[values.frame(fields["frames"][number]) for number in training_frames],
        issued=values.number(fields.get("issued", 0)),
        bypass=[values.frame(place) for place in shorten(fields.get("bypass", []))],
        has_started_call=any(each.get("has_started_call") for each in fields["recorders"].values()),
    )


class _GroupTable:
    """A record's groups, each listed once for each of its backends."""

    def __init__(self, groups: list[dict[str, Any]], recorded: Collection[str]) -> None:
        _at_most(sum(len(g["backends"]) for g in groups), limits.GROUPS_PER_RECORD, "groups")
        _at_most(sum(len(group["members"]) for group in groups), _MAX_RUNS, "runs of members")
        self.groups: list[Group] = []
        self.indexes: dict[tuple[str, str], int] = {}
        self.sequences: list[int | None] = []
        """For each of the groups, how many calls its backend has numbered."""
        self._in_group_order: list[tuple[range, ...]] = []
        sorted_ranks = 0
        for group in groups:
            name, members = values.name(group["name"]), _ranges(group["members"])
            if not _is_ascending(members):
                sorted_ranks += sum(map(len, members))
                _at_most(sorted_ranks, limits.WORLD_SIZE, "members out of order")
            described = Group(
                name, group_description(group["description"]), _ascending(members), ""
            )
            for backend, about in group["backends"].items():
                self.indexes[name, backend] = len(self.groups)
                self.sequences.append(about["sequence"])
                self._in_group_order.append(members)
                self.groups.append(
                    described._replace(
                        backend=values.name(backend),
                        has_calls=backend in recorded,
                        on_stream=bool(about["on_stream"]),
                    )
                )

    def serving(self, name: str, device: str) -> int | None:
        """Return the index of the group's backend that serves tensors on this type of device."""
        indexes = (index for (group, _), index in self.indexes.items() if group == name)
        return max(
            indexes, key=lambda i: self.groups[i].on_stream != (device == "cpu"), default=None
        )

    def global_rank(self, index: int, rank_in_group: int) -> int | None:
        for run in self._in_group_order[index]:
            if rank_in_group < len(run):
                return run[rank_in_group]
            rank_in_group -= len(run)
        return None


def _recorded_calls(
    table: _GroupTable, backend: str, recorder: dict[str, Any]
) -> Iterator[tuple[int, Call]]:
    """Yield the calls in one backend's recorder, each after the time at which it was made."""
    _at_most(len(recorder["entries"]), _MAX_ENTRIES, "entries")
    by_group: dict[str, list[Entry]] = {}
    for entry in map(_entry, recorder["entries"]):
        by_group.setdefault(entry.group, []).append(entry)
    for name, entries in by_group.items():
        index = table.indexes.get((name, backend))
        if index is None:
            continue
        on_stream = table.groups[index].on_stream
        for entry in flight_recorder.calls_on_group(
            entries, recorder["completed"], on_stream=on_stream
        ):
            if entry.is_p2p or table.sequences[index] != 0:
                yield entry.created_ns, _call(table, index, entry)


def _entry(row: Sequence[Any]) -> Entry:
    kinds: _Checks = (values.name, values.number, values.name, values.number, values.number)
    rest: _Checks = (values.number, values.name, values.number, values.name, bool, int)
    return Entry._make(check(value) for check, value in zip(kinds + rest, row, strict=True))


def _call(table: _GroupTable, index: int, entry: Entry) -> Call:
    operation, is_p2p = entry.operation, entry.is_p2p
    in_group = entry.peer_in_group if is_p2p else None
    peer = None if in_group is None else table.global_rank(index, in_group)
    kind = CallKind(index, operation, *entry.size, entry.site, entry.thread, is_p2p, peer)
    kind = kind._replace(is_from_backward=entry.is_from_backward)
    return Call(kind, entry.p2p_sequence if is_p2p else entry.sequence, entry.is_finished)


def _for_training_thread(calls: list[Call], sampled: str) -> list[Call]:
    """Return the calls with those of autograd's threads given to the thread that trains.

    `sampled` is the probe's guess at that thread. It yields if only other threads have made calls.
    """
    callers = [call.kind.thread for call in calls if not call.kind.is_from_backward]
    thread = flight_recorder.thread_of_backward(callers, sampled)
    return [
        call._replace(kind=call.kind._replace(thread=thread))
        if call.kind.is_from_backward
        else call
        for call in calls
    ]


def _present_kind(table: _GroupTable, present: dict[str, Any]) -> CallKind | None:
    """Return the call that the probe has read from a thread's frames, if its group is known."""
    index = table.serving(present["group"], present["device"])
    if index is None:
        return None
    operation = values.name(present["operation"])
    return CallKind(
        index,
        operation if operation == _BATCH else operation_name(operation),
        values.number(present["elements"]),
        dtype_name(values.name(present["dtype"])),
        values.number(present["site"]),
        values.name(present["thread"]),
        operation in ("send", "recv"),
        _optional_rank(present["peer"]),
        is_connecting=bool(present["is_starting"]),
    )


def _with_present_call(calls: list[Call], table: _GroupTable, kind: CallKind) -> list[Call]:
    """Return the calls with the one that a thread is in, where the recorder does not show that."""
    group = table.groups[kind.group]
    shows_waits = group.on_stream and group.has_calls
    on_group = [call for call in calls if call.kind.group == kind.group]
    if kind.is_connecting:
        if not (shows_waits and _is_unrecorded(kind, on_group, table.sequences[kind.group])):
            return calls
        return [*calls, Call(kind, 0 if kind.is_p2p else 1, is_finished=False)]
    if shows_waits:
        return calls
    # An entry says where a send or recv was started, and the frames say where it is waited for.
    entry = _last_transfer_like(kind, on_group)
    return [*(call for call in calls if call is not entry), Call(kind, 0, is_finished=False)]


def _is_unrecorded(kind: CallKind, on_group: list[Call], sequence: int | None) -> bool:
    """Return whether a call that is being made has no entry yet, for want of its communicator."""
    if kind.is_p2p:
        entry = _last_transfer_like(kind, on_group)
        return entry is None or entry.is_finished
    if kind.operation == _BATCH:  # It needs the whole group's, which no collective has made yet.
        return not sequence and all(call.is_finished for call in on_group)
    return sequence == 1 and all(call.kind.is_p2p for call in on_group)


def _last_transfer_like(kind: CallKind, calls: list[Call]) -> Call | None:
    return next((call for call in reversed(calls) if _is_same_transfer(call.kind, kind)), None)


def _is_same_transfer(one: CallKind, other: CallKind) -> bool:
    return one.is_p2p and (one.operation, one.peer) == (other.operation, other.peer)


def _newest(calls: list[Call]) -> list[Call]:
    """Return the newest calls, and unfinished ones of any age: the rank waits in the oldest."""
    by_worth = sorted(range(len(calls)), key=lambda i: (1, -i) if calls[i].is_finished else (0, i))
    return [calls[index] for index in sorted(by_worth[:_KEPT_CALLS])]


def _sites(calls: list[Call], sites: list[Any], frames: list[Any]) -> dict[int, list[RawFrame]]:
    """Return the frames of the newest calls' sites, for as many as there is room."""
    kept: dict[int, list[RawFrame]] = {}
    checked: dict[int, RawFrame] = {}
    room = _MAX_SITE_FRAMES
    for site in dict.fromkeys(call.kind.site for call in reversed(calls)):
        numbers = shorten(sites[site]) if site is not None else []
        room -= len(numbers)
        if room < 0 or len(kept) == _MAX_SITES:
            break
        if site is not None and numbers:
            checked.update((n, values.frame(frames[n])) for n in numbers if n not in checked)
            kept[site] = [checked[number] for number in numbers]
    return kept


def _joining(group: dict[str, Any]) -> Group:
    _at_most(len(group["members"]), _MAX_RUNS, "runs of members")
    return Group(
        values.name(group["name"]),
        group_description(group["description"]),
        _ascending(_ranges(group["members"])),
        values.name(group["backend"]),
        own_rank=_optional_rank(group.get("own_rank")),
        needs_all_ranks=bool(group.get("needs_all_ranks")),
        store_host=values.name(group.get("store_host", "")),
        store_port=values.number(group.get("store_port", 0), below=1 << 16),
    )


def _synced(value: dict[str, Any]) -> SyncedValue:
    return SyncedValue(
        values.name(value["library"]),
        values.name(value["key"]),
        values.name(value.get("hook", "")),
        bool(value["is_current"]),
        values.frame(value["site"]) if "site" in value else None,
        [values.frame(place) for place in value.get("definitions", [])[:_MAX_DEFINITIONS]],
    )


def _optional_rank(rank: Any) -> int | None:
    return None if rank is None else values.number(rank, limits.WORLD_SIZE)


def _ranges(runs: Sequence[Any]) -> tuple[range, ...]:
    ranges = tuple(range(first, first + count * stride, stride) for first, count, stride in runs)
    for run in ranges:
        for end in (run[0], run[-1], abs(run.step)):
            values.number(end, limits.WORLD_SIZE)
    _at_most(sum(map(len, ranges)), limits.WORLD_SIZE, "members of a group")
    return ranges


def _is_ascending(runs: tuple[range, ...]) -> bool:
    return all(run.step > 0 for run in runs) and all(a[-1] < b[0] for a, b in pairwise(runs))


def _ascending(runs: tuple[range, ...]) -> tuple[range, ...]:
    return runs if _is_ascending(runs) else flight_recorder.member_runs(chain(*runs))


def _at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLarge(f"the record is over the limit of {limit} {what}")
