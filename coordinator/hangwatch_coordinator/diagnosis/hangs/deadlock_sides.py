"""Sorts ranks that wait for one another into sides, each of which waits in one call.

It also compares the sides' records, which are Flight Recorder's lists of their collectives.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from hangwatch_coordinator.diagnosis.calls.collectives import signature
from hangwatch_coordinator.diagnosis.calls.departures import (
    callers_by_place,
    find_departure,
    find_one_sided,
    find_reshaped,
)
from hangwatch_coordinator.diagnosis.calls.synced_values import find_key_difference
from hangwatch_coordinator.diagnosis.calls.transfer_departures import find_transfer_departure
from hangwatch_coordinator.diagnosis.hangs.limits import (
    COMPARED_SIDES,
    RARE_CALL_ONE_IN,
    RECENT_CALLS,
)
from hangwatch_coordinator.diagnosis.ranks.stack_groups import (
    are_alternatives,
    fill_in_guards_and_visits,
    usual_step,
)
from hangwatch_coordinator.model.assessment import Assessment, StackGroup
from hangwatch_coordinator.model.collectives import (
    Departure,
    DepartureKind,
    Edge,
    KeyDifference,
    MatchedCollective,
    UnmatchedTransfer,
)
from hangwatch_coordinator.model.records import Call, Record
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.waits import Waiters, WaitGraph

Waiting = Mapping[int, Assessment]
_RanksInCall = tuple[Call | None, object, Sequence[int]]
"""A call, what sets it apart from others on the same line, and the ranks that are in it."""


@dataclass(frozen=True)
class ComparedSides:
    """The sides into which waiting ranks fall, and what a comparison of their records shows."""

    sides: Sequence[StackGroup]
    """The ranks by the call that they are in, the largest side first."""
    step: int | None = None
    """The step that most waiting ranks are at."""
    collectives: Sequence[MatchedCollective] = ()
    departure: Departure | None = None
    key: KeyDifference | None = None
    transfers: Sequence[UnmatchedTransfer] = ()


def sides_by_calls(
    collectives: Sequence[MatchedCollective], records: Mapping[int, Record], waiting: Waiting
) -> ComparedSides:
    """Return the sides of a deadlock in which members made different calls as one collective."""
    in_calls = (
        (call, signature(call), ranks) for each in collectives for call, ranks in each.calls
    )
    return _with_records(_sides(in_calls, waiting), collectives, records, waiting)


def sides_in_cycle(
    cycle: Sequence[Waiters], graph: WaitGraph, records: Mapping[int, Record], waiting: Waiting
) -> ComparedSides:
    """Return the sides of a deadlock in which each awaits a rank in the next one's call."""
    sides = _sides((_ranks_in_call(node, graph) for node in cycle), waiting)
    if len({side.stack and side.stack.place for side in sides}) == len(sides):
        # Ranks that wait behind the cycle at the same place show that place to be the common one.
        at_place: dict[str, list[int]] = defaultdict(list)
        for number, each in waiting.items():
            if stack := _call_site(graph.calls.get(number), each):
                at_place[stack.place].append(number)
        for side in sides:
            behind = set(at_place[side.stack.place] if side.stack else ()) - set(side.numbers)
            side.bystanders = len(behind)
            side.has_odd_count = _has_odd_count(side.numbers[0], behind, records)
        sides.sort(key=lambda side: -side.size)
    found = _with_records(sides, [n.collective for n in cycle if n.collective], records, waiting)
    transfers = [each for node in cycle for each in node.transfers]
    if transfers and found.departure is None:
        # The rank that left out a send may wait behind the cycle, and not in it.
        peers = (each.call.peer for node in graph.nodes for each in node.transfers)
        in_cycle = (number for side in sides for number in side.numbers)
        numbers = dict.fromkeys(n for n in (*in_cycle, *peers) if n is not None and n in waiting)
        departure = find_transfer_departure(numbers, records, graph.calls)
        found = replace(found, departure=departure)
    return replace(found, transfers=transfers)


def sides_by_stacks(
    graph: WaitGraph,
    groups: Sequence[StackGroup],
    records: Mapping[int, Record],
    assessments: Sequence[Assessment],
) -> ComparedSides:
    """Return the sides of a deadlock that the records do not prove.

    Any records that there are still add to the sides. If a cycle of waits is known, ranks that only
    wait behind it are left out.
    """
    if not records and not graph.cycle(Edge.INFERRED):
        return ComparedSides(groups, usual_step(groups))
    waiting = {each.rank.rank: each for each in assessments}
    if cycle := graph.cycle(Edge.INFERRED):
        found = sides_in_cycle(cycle, graph, records, waiting)
        if len(found.sides) > 1:
            return found
    return _with_records(
        groups, [n.collective for n in graph.nodes if n.collective], records, waiting
    )


def _has_odd_count(number: int, others: Iterable[int], records: Mapping[int, Record]) -> bool:
    """Return whether a rank has made more or fewer calls than others that run the same code."""
    own = records.get(number)
    if own is None:
        return False
    places = {kind.place for kind in own.history.kinds}
    compared = itertools.islice(filter(None, map(records.get, sorted(others))), COMPARED_SIDES)
    alike = [
        _collective_counts(each)
        for each in compared
        if {k.place for k in each.history.kinds} == places
    ]
    return bool(alike) and _collective_counts(own) not in alike


def _collective_counts(record: Record) -> list[int]:
    """Return the number of collectives on each of its groups, up to the one that it waits in."""
    history, counts = record.history, [0] * len(record.groups)
    for position in range(record.unfinished[0] if record.unfinished else len(history)):
        if not history[position].is_p2p:
            counts[history[position].group] = history.sequences[position]
    return sorted(counts)


def was_made_before(call: Call | None, record: Record | None) -> bool:
    """Return whether the record has a finished call from the same place."""
    if call is None or record is None:
        return False
    kinds = {n for n, kind in enumerate(record.history.kinds) if kind.place == call.place}
    finished = record.history.calls[: record.unfinished[0] if record.unfinished else None]
    return bool(call.place) and any(kind in kinds for kind in finished)


def repeats_its_call(side: StackGroup) -> bool:
    """Return whether a side's present call `was_made_before`, by its first rank's record."""
    return was_made_before(side.call, side.members[0].rank.record)


def _ranks_in_call(node: Waiters, graph: WaitGraph) -> _RanksInCall:
    call = graph.calls.get(node.ranks[0]) if node.ranks else None
    return call, call and (call.operation, call.group), node.ranks


def _call_site(call: Call | None, assessment: Assessment) -> Stack | None:
    """Return the stack that made a recorded call, or else the rank's present stack."""
    return (call and call.site) or assessment.stack


def _sides(in_calls: Iterable[_RanksInCall], waiting: Waiting) -> list[StackGroup]:
    """Return one side for each distinct call, so the same fault in many groups makes only two."""
    found: dict[tuple[object, object], StackGroup] = {}
    placed: set[int] = set()
    for call, difference, numbers in in_calls:
        members = [waiting[n] for n in numbers if n in waiting and n not in placed]
        placed.update(numbers)
        if members:
            stack = _call_site(call, members[0])
            key: tuple[object, object] = stack and stack.place, difference
            if key not in found and len(found) < COMPARED_SIDES:
                twins = (
                    k
                    for k, s in found.items()
                    if k[1] == difference and are_alternatives(s.stack, stack)
                )
                key = next(twins, key)
            found.setdefault(key, StackGroup(stack, [], call)).members += members
    return sorted(found.values(), key=lambda s: (-s.size, s.stack.place if s.stack else ""))


def _with_records(
    sides: Sequence[StackGroup],
    collectives: Sequence[MatchedCollective],
    records: Mapping[int, Record],
    waiting: Waiting,
) -> ComparedSides:
    """Return these sides, with the guards, departure and logged value that set them apart."""
    step = usual_step([StackGroup(None, list(waiting.values()))])
    if not sides or not records:
        fill_in_guards_and_visits(sides)
        return ComparedSides(sides, step)
    fill_in_guards_and_visits(sides, _recent_sites(records.get(sides[0].numbers[0])))
    for side in sides:
        if was_made_before(side.call, records.get(side.numbers[0])):
            side.was_visited, side.is_usual, side.is_odd = True, True, False
    if len({side.call.thread for side in sides if side.call}) > 1:
        for side in sides:  # Another thread's stack has other conditions, whatever its rank did.
            side.guard, side.is_odd = None, False
    is_whole = records.keys() >= waiting.keys() and not any(c.unrecorded for c in collectives)
    if is_whole:
        callers = callers_by_place(records)
        for side in sides:
            is_new = side.call is not None and not side.was_visited
            side.is_lone = is_new and callers[side.stack.place if side.stack else ""] <= len(
                side.members
            )
    departure = _departure(collectives, sides, records)
    if departure and not is_whole:  # A rank without a record may have left the pattern first.
        departure = replace(departure, is_contested=True)
    key = find_key_difference(waiting.values(), records)
    if key and not key.is_hook_shared:
        # Ranks that are stuck under a condition of their own have simply not got to that hook.
        lacking = set(key.lacking)
        key = None if any(s.guard and s.numbers[0] in lacking for s in sides) else key
    return ComparedSides(sides, step, collectives, departure, key)


def _departure(
    involved: Sequence[MatchedCollective],
    sides: Sequence[StackGroup],
    records: Mapping[int, Record],
) -> Departure | None:
    """Return the call at which some of the ranks left the job's pattern, if one stands out."""
    involved = sorted(involved, key=lambda each: each.group.size)
    found = find_departure(involved, records, (n for side in sides[::-1] for n in side.numbers))
    if found is None and involved and involved[0].has_unequal_sizes:
        found = find_reshaped(involved[0], records)
    if found and (found.kind is not DepartureKind.EXTRA or found.calls_since):
        return found
    if found and _is_conditional(found, sides):
        return found
    one_sided = next(filter(None, (find_one_sided(each, records) for each in involved[:2])), None)
    # When most ranks reach a new call under no condition, that is where the program leads.
    is_few = found is not None and len(found.ranks) * 2 <= found.group.size
    return one_sided or (found if is_few else None)


def _is_conditional(departure: Departure, sides: Sequence[StackGroup]) -> bool:
    """Return whether the new call is under a condition that sets its ranks apart.

    For most of the ranks to be wrong, it must be a check of the rank, since a periodic call that
    one rank misses looks the same.
    """
    side = next((side for side in sides if side.numbers[0] in departure.ranks), None)
    is_few = len(departure.ranks) * 2 <= departure.group.size
    return side is not None and bool(side.guard if is_few else side.is_under_rank_check)


def _recent_sites(record: Record | None) -> list[Stack]:
    """Return the places of the rare calls that a rank made just before its present one.

    The rank has passed the `if`s around those, so another rank that is under one is only late.
    """
    if record is None:
        return []
    end = record.unfinished[0] if record.unfinished else len(record.history)
    recent = [record.history[position] for position in range(max(0, end - RECENT_CALLS), end)]
    counts = Counter(record.history.calls)
    return [
        c.site
        for c in recent
        if c.site and counts[record.history.kinds.index(c)] * RARE_CALL_ONE_IN < end
    ]
