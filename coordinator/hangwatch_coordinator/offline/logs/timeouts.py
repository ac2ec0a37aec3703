"""Turns the timeouts that NCCL's watchdog has logged into records of the ranks' calls."""

from collections import defaultdict
from collections.abc import Mapping

from hangwatch_coordinator.model.records import Call, CallHistory, Group, Record
from hangwatch_coordinator.offline.logs.events import DEFAULT_GROUP, NcclTimeout
from hangwatch_coordinator.offline.logs.ranks import LoggedRank
from hangwatch_proto.formats.flight_recorder import UNKNOWN_DTYPE


def records_from_watchdog(ranks: Mapping[int, LoggedRank], world_size: int) -> dict[int, Record]:
    """Return, by rank, the record that the lines of NCCL's watchdog amount to.

    It holds the call that timed out, and only the number of the newest call behind that.
    """

    def group_named(name: str) -> tuple[Group]:
        return (Group(name, (0, world_size, 1) if name == DEFAULT_GROUP else ()),)

    timeouts = {number: each.timeout for number, each in ranks.items() if each.timeout}
    groups = _groups_of(timeouts)
    named = {(groups[n], t.collective_number): t for n, t in timeouts.items() if t.operation}
    records = {}
    for number, timeout in timeouts.items():
        if (group := groups[number]) and (sequence := timeout.collective_number) is not None:
            made = timeout if timeout.operation else named.get((group, sequence), timeout)
            size = (0, "") if made.elements is None else (made.elements, UNKNOWN_DTYPE)
            calls = {sequence: Call(0, made.operation or "a collective", *size)}
            calls.setdefault(max(sequence, timeout.last_enqueued), Call(0, ""))
            records[number] = Record(group_named(group), _history(calls), unfinished=[0])
    for number, logged in ranks.items():
        if logged.counts and not logged.timed_out_at and logged.counts[0] == logged.counts[1]:
            history = _history({max(0, logged.counts[0]): Call(0, "")})
            records[number] = Record(group_named(DEFAULT_GROUP), history)
    return records


def _groups_of(timeouts: Mapping[int, NcclTimeout]) -> dict[int, str]:
    """Return each rank's group. It is empty unless the log shows which ranks share it."""
    # With no group in the log, only equal numbers show that the calls are on one.
    is_one_call = len({each.sequence for each in timeouts.values()}) == 1
    groups = {n: each.group or ("?" if is_one_call else "") for n, each in timeouts.items()}
    # In torch 2.3 each rank numbers its own groups, so one number may stand for several.
    places = defaultdict(list)
    for number, each in timeouts.items():
        if each.rank_in_group is not None:
            places[groups[number]].append(each.rank_in_group)
    unclear = {group for group, each in places.items() if len(set(each)) < len(each)}
    return {number: "" if group in unclear else group for number, group in groups.items()}


def _history(calls: Mapping[int, Call]) -> CallHistory:
    return CallHistory(tuple(calls.values()), tuple(range(len(calls))), tuple(calls))
