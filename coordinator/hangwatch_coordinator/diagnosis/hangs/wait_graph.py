"""Works out which ranks wait for which others, from their stacks and their records.

A record is Flight Recorder's list of a rank's collectives.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hangwatch_coordinator.diagnosis.calls.collectives import match, match_collectives
from hangwatch_coordinator.diagnosis.calls.group_setup import ranks_awaited_by_creator
from hangwatch_coordinator.diagnosis.calls.present_calls import CallsOfRanks
from hangwatch_coordinator.diagnosis.calls.transfers import needs_of_transfers, transfer_in
from hangwatch_coordinator.diagnosis.ranks.stack_groups import are_alternatives
from hangwatch_coordinator.model.assessment import Assessment, FirstAssessments, RecordProof
from hangwatch_coordinator.model.collectives import Edge, MatchedCollective
from hangwatch_coordinator.model.records import Call, Group, GroupKey, Record
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import Activity
from hangwatch_coordinator.model.waits import Waiters, WaitGraph

_WAITING = Activity.WAITING  # Before Python 3.12, looking a member up is slow.


def build_wait_graph(
    ranks: Sequence[Assessment], records: Mapping[int, Record], *, posted_hold: bool = False
) -> WaitGraph:
    """Return who waits for whom.

    With `posted_hold`, a posted send or recv is taken to hold up all later calls on its stream.
    """
    waiters = [each for each in ranks if each.activity is _WAITING]
    if not waiters:
        return WaitGraph()
    if not records and not any(map(transfer_in, {each.stack for each in waiters})):
        return WaitGraph([Waiters([each.rank.rank for each in waiters], None)])
    waiting = {each.rank.rank: each for each in waiters}
    calls_of = CallsOfRanks(ranks, records, posted_hold=posted_hold)
    in_collective: dict[tuple[GroupKey, int, bool], tuple[Group, list[int]]] = {}
    creating: dict[tuple[Group, int], list[int]] = defaultdict(list)
    nodes: list[Waiters] = []
    calls: dict[int, Call] = {}
    unknown: list[int] = []
    for number, each in waiting.items():
        record = records.get(number)
        if record and record.joining:
            creating[record.joining, record.creation_count].append(number)
        elif record and (awaited := calls_of.awaited_collective(each, record)):
            call, sequence, is_sure = awaited
            group, calls[number] = record.groups[call.group], call
            key = group.key, sequence, is_sure
            (in_collective.get(key) or in_collective.setdefault(key, (group, [])))[1].append(number)
        elif transfers := needs_of_transfers(calls_of[number], calls_of):
            nodes.append(Waiters([number], transfers.needs, transfers=transfers.unmatched))
            if transfers.unmatched:
                calls[number] = transfers.unmatched[0].call
        else:
            unknown.append(number)
    matched = match_collectives(records)
    for (group_key, sequence, is_sure), (group, numbers) in in_collective.items():
        collective = matched.get((group_key, sequence)) or match(group, sequence, records)
        needs = _missing_members(collective, waiting[numbers[0]].stack, waiting, is_sure=is_sure)
        if needs is not None and group.on_stream:
            needs = _members_queued_elsewhere(collective, numbers, calls) | needs
        nodes.append(Waiters(numbers, needs, collective))
    nodes += _group_creators(list(creating.values()), records)
    nodes += [Waiters(unknown, None)] if unknown else []
    return WaitGraph(nodes, [each for each in matched.values() if each.has_unequal_sizes], calls)


def prove_waits(graph: WaitGraph, views: FirstAssessments) -> RecordProof:
    """Return which of the ranks whose call counts have stopped are confirmed by records to wait.

    A mismatch or a cycle confirms all such waits. Unequal sizes and calls queued in another order
    do not, since both may run well once a kernel ends. A wait is also confirmed if it leads to a
    rank that has exited or is blocked.
    """
    counted = views.by_counts
    if not counted:
        return RecordProof()
    if any(each.is_mismatched for each in graph.mismatches) or graph.cycle(Edge.RECORDED):
        return RecordProof(counted)
    stuck = {each.rank.rank for each in views.seen if _will_not_come(each)}
    held_up: set[int] = set()
    while stuck:
        lacking = (node for node in graph.nodes if node.needs and not stuck.isdisjoint(node.needs))
        stuck = {number for node in lacking for number in node.ranks} - held_up
        held_up |= stuck
    return RecordProof(held_up, graph.may_complete() and not graph.mismatches)


def _will_not_come(seen: Assessment) -> bool:
    """Return whether a rank has exited or is blocked, so that its peers wait for it in vain.

    A rank that polls does not count, since it may be waiting for what its peers compute.
    """
    is_blocked = seen.blocked_by is not None and not seen.blocked_by.may_await_a_rank
    return seen.activity is Activity.GONE or (seen.activity is Activity.BLOCKED and is_blocked)


def _missing_members(
    collective: MatchedCollective,
    place: Stack | None,
    waiting: Mapping[int, Assessment],
    *,
    is_sure: bool,
) -> dict[int, Edge] | None:
    """Return the members that have not come to a collective, or None if that is not known.

    A member without a record is taken to have arrived if it waits at the same place.
    """

    def has_arrived(other: Assessment | None) -> bool:
        if other is None:
            return False
        is_same = other.stack and place and other.stack.place == place.place
        return bool(is_same) or are_alternatives(other.stack, place)

    needs = {n: Edge.INFERRED for n in collective.unrecorded if not has_arrived(waiting.get(n))}
    needs |= dict.fromkeys(collective.absent, Edge.RECORDED if is_sure else Edge.INFERRED)
    return needs if needs or (is_sure and collective.group.members) else None


def _members_queued_elsewhere(
    collective: MatchedCollective, here: Sequence[int], awaited: Mapping[int, Call]
) -> dict[int, Edge]:
    """Return the members that have queued the collective behind another call that they wait in."""
    callers = set().union(*(made.ranks for made in collective.calls))
    behind = callers.difference(here, collective.finished)
    return dict.fromkeys(sorted(filter(awaited.__contains__, behind)), Edge.QUEUED)


def _group_creators(parties: Sequence[list[int]], records: Mapping[int, Record]) -> list[Waiters]:
    """Return a node of the graph for each set of ranks that create the same process group."""
    others = {n: record for n, record in records.items() if not record.joining} if parties else {}
    awaited = (ranks_awaited_by_creator(records[party[0]], others) for party in parties)
    return [
        Waiters(party, dict.fromkeys(numbers, Edge.RECORDED) or None)
        for party, numbers in zip(parties, awaited, strict=True)
    ]
