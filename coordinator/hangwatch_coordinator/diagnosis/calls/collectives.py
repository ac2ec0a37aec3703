"""Matches the ranks' unfinished collectives: who has issued each, as what, and from which line.

It works on each rank's record, which is Flight Recorder's list of its collectives.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from hangwatch_coordinator.model.collectives import MadeCall, MatchedCollective
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.records import Call, CallHistory, Group, GroupKey, Record

_ANY_SIZE = ("all_to_all", "scatter", "barrier", "coalesced")
"""Operations whose inputs differ between ranks by design."""
_UNEVEN_ON_STREAMS = ("all_gather", "reduce_scatter")
"""Operations for which NCCL and its like take lists of unequal tensors."""


def records_of(job: Job) -> dict[int, Record]:
    """Return the records that describe the present, by rank number.

    A rank that has ended or fallen silent may have moved since its record. Where two processes
    claim one rank number, no record can be matched with another.
    """
    if job.has_duplicates:
        return {}
    return {r.rank: r.record for r in job.ranks if r.record and not (r.exit or r.silent)}


def match_collectives(
    records: Mapping[int, Record],
) -> dict[tuple[GroupKey, int], MatchedCollective]:
    """Return each collective that is some rank's oldest unfinished one in its group.

    A rank's later ones were only queued ahead, and nothing waits for them yet.
    """
    matched: dict[tuple[GroupKey, int], MatchedCollective] = {}
    listing: Mapping[str, Sequence[int]] = {}
    oldest_of = cache(_oldest_in_each_group)  # Thousands of ranks share one history.
    # And the ranks of a node often share the whole record.
    for record in {id(each): each for each in records.values()}.values():
        for index, sequence in oldest_of(record.history, *record.unfinished):
            group = record.groups[index]
            if (key := (group.key, sequence)) not in matched:
                if not (group.members or listing):
                    listing = _ranks_by_listed_group(records)
                matched[key] = match(group, sequence, records, listing.get(group.name, ()))
    return matched


def _oldest_in_each_group(history: CallHistory, *unfinished: int) -> list[tuple[int, int]]:
    """Return the index of each group with an unfinished collective, and the oldest's number."""
    oldest: dict[int, int] = {}
    for position in unfinished:
        if not history[position].is_p2p:
            oldest.setdefault(history[position].group, history.sequences[position])
    return list(oldest.items())


def _ranks_by_listed_group(records: Mapping[int, Record]) -> dict[str, list[int]]:
    """Return, for each group whose members no record names, the ranks that list it."""
    listing: dict[str, list[int]] = defaultdict(list)
    for number, record in records.items():
        for group in record.groups:
            if not group.members:
                listing[group.name].append(number)
    return listing


def match(
    group: Group, sequence: int, records: Mapping[int, Record], known_members: Sequence[int] = ()
) -> MatchedCollective:
    """Return what each member of a group has done about its collective of this number."""
    calls: dict[tuple[object, ...], MadeCall] = {}
    absent: list[int] = []
    unrecorded, finished, key = [], set(), group.key

    @cache  # Thousands of ranks share one history.
    def part_in(history: CallHistory, index: int) -> tuple[list[int], int | None]:
        """Return the list that this history's ranks belong on, and the position of their call."""
        position, last = history.position_of(index, sequence), history.newest(index)
        if last is None or history.sequences[last] < sequence:
            return absent, None
        if position is None:
            return [], None
        call = history[position]
        identity = *signature(call), call.place, bool(call.thread)
        return calls.setdefault(identity, MadeCall(call, [])).ranks, position

    for number in group.ranks() if group.members else known_members:
        record = records.get(number)
        index = record.index_of(key) if record else None
        if record is None or index is None:
            unrecorded += [number] if group.members else []
            continue
        ranks, position = part_in(record.history, index)
        ranks.append(number)
        if position is not None and position not in record.unfinished:
            finished.add(number)
    made = sorted(calls.values(), key=lambda each: (-len(each.ranks), each.call.place))
    known = [each.call for each in made if each.call.operation and not each.call.is_connecting]
    operations, differs = {call.operation for call in known}, len(set(map(signature, known))) > 1
    may_differ = (
        group.on_stream and len(operations) == 1 and known[0].operation in _UNEVEN_ON_STREAMS
    )
    return MatchedCollective(
        group, sequence, made, absent, finished, unrecorded, differs and not may_differ, differs
    )


def were_sizes_equal(collective: MatchedCollective, records: Mapping[int, Record]) -> bool | None:
    """Return whether all members passed equal sizes at the previous call from the same line.

    Return None if there was no such call, or if the members call from different lines.
    """
    if len({made.call.place for made in collective.calls}) > 1:
        return None
    sizes = set()
    for call, ranks in collective.calls:
        history = records[ranks[0]].history
        end = history.find(call.group, collective.sequence - 1)
        earlier = (history[position] for position in range(-1 if end is None else end, -1, -1))
        last = next((c for c in earlier if (c.group, c.place) == (call.group, call.place)), None)
        if last is None:
            return None
        sizes.add(signature(last))
    return len(sizes) == 1


def signature(call: Call) -> tuple[str, int, str]:
    """Return what must be equal on all members: the operation, and mostly its size and type."""
    is_free = call.operation.lstrip("_").startswith(_ANY_SIZE)
    return (call.operation, 0, "") if is_free else (call.operation, call.elements, call.dtype)
