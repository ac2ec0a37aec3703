"""Turns a probe's record into evidence. One that makes no sense is dropped, with a note."""

import weakref
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from hangwatch_coordinator.model.memo import Memo
from hangwatch_coordinator.model.records import Call, CallHistory, Group, Record, SyncedValue
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb

_TEXT = slice(256)
_MOST_RUNS = 1024
_SHARED_GROUP_BYTES = 1024
_DANGLING = "its calls refer to things that it does not have"
_BESIDE_THE_CALLS: Any = set(pb.Record.DESCRIPTOR.fields_by_name) - {"kinds", "calls", "sequences"}

SharedHistories = weakref.WeakValueDictionary[tuple[object, ...], CallHistory]


class DamagedRecord(Exception):
    """Why a record cannot be used. The rest of its heartbeat still can."""


def decode_record(
    message: pb.Record,
    stacks: Mapping[int, Stack],
    shared: SharedHistories,
    earlier: Mapping[int, Record | str],
) -> Record:
    """Return the record that a message holds, or raise DamagedRecord.

    The message is emptied. `earlier` holds the stream's other records, by id.
    """
    for items, limit, what in (
        (message.calls, limits.CALLS_PER_RECORD, "calls"),
        (message.unfinished, limits.CALLS_PER_RECORD, "unfinished calls"),
        (message.kinds, limits.CALL_KINDS_PER_RECORD, "distinct calls"),
        (message.groups, limits.GROUPS_PER_RECORD, "groups"),
        (message.synced, limits.SYNCED_VALUES_PER_RECORD, "synced values"),
    ):
        if len(items) > limit:
            raise DamagedRecord(f"it has more than {limit} {what}")
    groups, unfinished = tuple(map(_group, message.groups[:])), sorted(set(message.unfinished[:]))
    synced = tuple(
        [
            SyncedValue(v.key[_TEXT], v.hook[_TEXT], stacks.get(v.site), v.is_current)
            for v in message.synced[:]
        ]
    )
    joining = _group(message.joining) if message.HasField("joining") else None
    rest = message.creation_count, message.issued, stacks.get(message.bypass)
    has_started_call = message.has_started_call
    if not message.same_calls_as:
        history = _history(message, stacks, shared)
    elif isinstance(twin := earlier.get(message.same_calls_as), Record):
        history = twin.history
    else:
        raise DamagedRecord(twin or _DANGLING)
    if (unfinished and unfinished[-1] >= len(history)) or _groups_needed(history) > len(groups):
        raise DamagedRecord(_DANGLING)
    return Record(groups, history, unfinished, synced, joining, *rest, has_started_call)


def fits_job(record: Record, world_size: int) -> bool:
    """Return whether a job of that size has room for all members of the record's groups.

    A group that is still being created is left out, since its members may be the job's mistake.
    """
    return not [group for group in record.groups if _least_world_size[group.members] > world_size]


@Memo
def _least_world_size(members: tuple[int, ...]) -> int:
    runs = zip(members[0::3], members[1::3], members[2::3], strict=True)
    ends = [first + (count - 1) * (stride or 1) + 1 for first, count, stride in runs]
    return max([sum(members[1::3]), *ends])


@lru_cache(maxsize=8)
def _groups_needed(history: CallHistory) -> int:
    return max((kind.group + 1 for kind in history.kinds), default=0)


def _history(
    message: pb.Record, stacks: Mapping[int, Stack], shared: SharedHistories
) -> CallHistory:
    """Return the record's calls, as one object for all ranks that made the same calls.

    Comparing bytes is quicker than decoding. Only the ids of the call sites differ from stream to
    stream, so the stacks are compared in their place.
    """
    kinds, sites = message.kinds[:], []
    for kind in kinds:
        sites.append(stacks.get(kind.site))
        kind.site = 0
    for name in _BESIDE_THE_CALLS:
        message.ClearField(name)
    content = tuple(sites), message.SerializeToString()
    history = shared.get(content)
    if history is None:
        calls, sequences = tuple(message.calls[:]), tuple(message.sequences[:])
        if len(sequences) != len(calls) or max(calls, default=-1) >= len(kinds):
            raise DamagedRecord(_DANGLING)
        history = shared[content] = CallHistory(tuple(map(_call, kinds, sites)), calls, sequences)
    return history


def _group(message: pb.Group) -> Group:
    """Return the group, as one object for all of its members, which saves memory and time."""
    data = message.SerializeToString()
    return _shared_group(data) if len(data) <= _SHARED_GROUP_BYTES else _decode_group(message)


@lru_cache(maxsize=1024)
def _shared_group(data: bytes) -> Group:
    return _decode_group(pb.Group.FromString(data))


def _decode_group(message: pb.Group) -> Group:
    members = tuple(message.members[: 3 * _MOST_RUNS + 1])
    if len(members) % 3 or sum(members[1::3]) > limits.WORLD_SIZE:
        raise DamagedRecord("the members of a group make no sense")
    return Group(
        message.name[_TEXT],
        members,
        message.description[_TEXT],
        message.backend[_TEXT],
        message.has_calls,
        message.own_rank if message.HasField("own_rank") else None,
        message.on_stream,
        message.needs_all_ranks,
        message.store_host[_TEXT],
        message.store_port,
    )


def _call(message: pb.CallKind, site: Stack | None) -> Call:
    return Call(
        message.group,
        message.operation[_TEXT],
        message.elements,
        message.dtype[_TEXT],
        site,
        message.thread[_TEXT],
        message.is_p2p,
        message.peer if message.HasField("peer") else None,
        message.is_connecting,
    )
