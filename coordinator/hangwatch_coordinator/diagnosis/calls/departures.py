"""Finds the first call at which some ranks did something else than the rest: a departure.

Ranks may break their pattern together, for an evaluation or a checkpoint. A break is a departure
only if other members of the group that it concerns kept to theirs.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.calls.call_pattern import pattern_of
from hangwatch_coordinator.diagnosis.calls.collectives import signature
from hangwatch_coordinator.diagnosis.calls.limits import HABIT, STUDIED_BREAKS, STUDIED_HISTORIES
from hangwatch_coordinator.diagnosis.ranks.stack_groups import are_alternatives
from hangwatch_coordinator.model.collectives import Departure, DepartureKind, MatchedCollective
from hangwatch_coordinator.model.records import Call, CallHistory, Group, Record


class _Member(NamedTuple):
    """Those of a group's members that share one history, and the group's index in it."""

    history: CallHistory
    group: int


def find_departure(
    involved: Sequence[MatchedCollective], records: Mapping[int, Record], first: Iterable[int]
) -> Departure | None:
    """Return the earliest call at which some members of a stuck collective left their pattern.

    The histories of the ranks in `first` are studied first.
    """
    alike = _distinct_histories([*map(records.get, first), *records.values()])
    found: dict[tuple[object, ...], tuple[Departure, set[int]]] = {}
    for group in dict.fromkeys(each.group for each in involved):
        members = _members_by_history(group, records, alike)
        for member, ranks in members.items():
            if each := _first_departure(group, member, members, records[ranks[0]]):
                key = each.kind, each.expected.place, each.actual.place, each.calls_since > 0
                known, departed = found.get(key, (each, set()))
                departed.update(ranks)
                found[key] = max(known, each, key=lambda d: d.calls_since), departed
    departures = [replace(each, ranks=tuple(sorted(ranks))) for each, ranks in found.values()]
    return _earliest(departures, records)


def find_reshaped(collective: MatchedCollective, records: Mapping[int, Record]) -> Departure | None:
    """Return the departure of ranks that pass another size than this line always had."""
    group, usual = collective.group, None
    if len({made.call.operation for made in collective.calls}) > 1:
        return None
    for made in collective.calls:
        history = records[made.ranks[0]].history
        end = history.find(made.call.group, collective.sequence - 1)
        earlier = Counter(history.calls[: 0 if end is None else end + 1])
        alike = [n for n in earlier if _is_same_call(history.kinds[n], made.call)]
        if len(alike) != 1 or (usual and signature(usual) != signature(history.kinds[alike[0]])):
            return None
        usual, times = history.kinds[alike[0]], earlier[alike[0]]
    if usual is None:
        return None
    odd = [m for m in collective.calls if signature(m.call) != signature(usual)]
    if not 0 < len(odd) < len(collective.calls):
        return None
    ranks = tuple(sorted(number for made in odd for number in made.ranks))
    return Departure(
        DepartureKind.RESHAPED, ranks, usual, odd[0].call, group, collective.sequence, times, 0
    )


def find_one_sided(
    collective: MatchedCollective, records: Mapping[int, Record]
) -> Departure | None:
    """Return the departure of ranks that have always made a call that the others do not make.

    Such a fault breaks no pattern. It does not count if each side makes the call on a line of its
    own, as in `if rank == 0: ... else: ...`.
    """
    group = collective.group
    members = _members_by_history(
        group, records, _distinct_histories(map(records.get, group.ranks()))
    )
    studied = list(members)
    if len(studied) < 2:
        return None
    largest = max(studied, key=lambda member: len(members[member]))
    pairs = [pair for m in studied if m != largest for pair in ((m, largest), (largest, m))]
    for own, other in pairs:
        ours, theirs = _by_sequence(own), _by_sequence(other)
        our_places, their_places = ({c.place for c in each.values()} for each in (ours, theirs))
        for sequence, call in ours.items():
            partner = theirs.get(sequence)
            if (
                partner
                and sequence < collective.sequence
                and call.place not in their_places
                and partner.place in our_places
                and not are_alternatives(call.site, partner.site)
            ):
                ranks, since = tuple(members[own]), collective.sequence - sequence
                return Departure(
                    DepartureKind.ONE_SIDED, ranks, partner, call, group, sequence, 0, since
                )
    return None


def callers_by_place(records: Mapping[int, Record]) -> Counter[str]:
    """Return how many ranks have made a call from each place."""
    callers: Counter[str] = Counter()
    for history, ranks in Counter([record.history for record in records.values()]).items():
        callers.update(dict.fromkeys((kind.place for kind in history.kinds), ranks))
    return callers


def _distinct_histories(records: Iterable[Record | None]) -> dict[int, CallHistory]:
    """Return one history for each sequence of calls, sizes apart, up to `STUDIED_HISTORIES`."""
    found: dict[int, CallHistory] = {}
    for history in dict.fromkeys([record.history for record in records if record]):
        found.setdefault(history.outline, history)
        if len(found) == STUDIED_HISTORIES:
            break
    return found


def _members_by_history(
    group: Group, records: Mapping[int, Record], studied: Mapping[int, CallHistory]
) -> dict[_Member, list[int]]:
    """Return the numbers of a group's members, sorted by the studied history that each has."""
    members: dict[tuple[int, int], list[int]] = defaultdict(list)
    key = group.key
    for number in group.ranks():
        if (record := records.get(number)) and (index := record.index_of(key)) is not None:
            members[record.history.outline, index].append(number)
    return {
        _Member(studied[outline], index): ranks
        for (outline, index), ranks in members.items()
        if outline in studied
    }


def _by_sequence(member: _Member) -> dict[int, Call]:
    """Return a member's collectives on its group, by their sequence numbers."""
    history = member.history
    calls = ((history.sequences[position], history[position]) for position in range(len(history)))
    return {n: call for n, call in calls if call.group == member.group and not call.is_p2p}


def _first_departure(
    group: Group, member: _Member, members: Collection[_Member], record: Record
) -> Departure | None:
    """Return the first break in a member's pattern that the group's other members did not share."""
    history, others = member.history, [other for other in members if other != member]
    stuck_at = record.unfinished[0] if record.unfinished else len(history) - 1
    for each in pattern_of(history).breaks[-STUDIED_BREAKS:]:
        if each.position > stuck_at:
            break  # Run-ahead, which nothing waits for yet.
        expected, actual = history[each.expected], history[each.position]
        is_harmless = expected.group == actual.group and expected.operation == actual.operation
        is_harmless &= each.is_replacement or are_alternatives(expected.site, actual.site)
        concerned = expected if each.is_skip else actual
        if concerned.group != member.group or (is_harmless and each.position < stuck_at):
            continue
        sequence = _next_sequence(member, each.position)
        if not each.is_skip and _is_routine(history, each.position, sequence, others):
            continue
        if not all(
            _broke_too(other, sequence, None if each.is_skip else actual) for other in others
        ):
            kind = DepartureKind.SKIPPED if each.is_skip else DepartureKind.EXTRA
            if each.is_skip and _is_postponed(history, expected, each.position, stuck_at):
                kind = DepartureKind.REORDERED
            since = max(0, stuck_at - each.position)
            return Departure(kind, (), expected, actual, group, sequence, each.times, since)
    return None


def _is_postponed(history: CallHistory, expected: Call, position: int, stuck_at: int) -> bool:
    """Return whether the expected call comes next, behind an awaited call on another group."""
    is_next = position + 1 < len(history) and history[position + 1] == expected
    return is_next and position == stuck_at and history[position].group != expected.group


def _is_routine(
    history: CallHistory, position: int, sequence: int, others: Iterable[_Member]
) -> bool:
    """Return whether the rank has often made this call, and another member made it too."""
    call = history[position]
    partners = filter(None, (_call_at(other, sequence) for other in others))
    return history.calls[:position].count(history.calls[position]) >= HABIT and any(
        _is_same_call(call, each) or are_alternatives(call.site, each.site) for each in partners
    )


def _call_at(member: _Member, sequence: int) -> Call | None:
    position = member.history.position_of(member.group, sequence)
    return None if position is None else member.history[position]


def _next_sequence(member: _Member, position: int) -> int:
    """Return the number that the group's next collective had at this point of the history."""
    history = member.history
    if history[position].group == member.group:
        return history.sequences[position]
    earlier = (p for p in range(position - 1, -1, -1) if history[p].group == member.group)
    return next((history.sequences[p] + 1 for p in earlier if not history[p].is_p2p), 1)


def _broke_too(other: _Member, sequence: int, extra: Call | None) -> bool:
    """Return whether another member also did something unusual at this collective.

    `extra` is the unexpected call, or None for a skip. For a skip, the calls that led the other
    member to the collective count too.
    """
    history = other.history
    before = history.find(other.group, sequence - 1)
    if (position := history.position_of(other.group, sequence)) is None:
        if history.newest(other.group) != before:
            return True  # That collective is older than its record.
        return not extra and pattern_of(history).has_surprise(before or -1, len(history))
    if extra and _is_same_call(history[position], extra):
        return True
    return pattern_of(history).has_surprise(position - 1 if extra else before or -1, position)


def _is_same_call(one: Call, other: Call) -> bool:
    return (one.operation, one.place) == (other.operation, other.place)


def _earliest(found: Sequence[Departure], records: Mapping[int, Record]) -> Departure | None:
    """Return the departure that came first, if one did.

    When a rank has drifted, all the others reach the end of the loop without it. That looks like a
    departure of theirs, and is explained by the earlier one.
    """
    if len(found) > 1:  # A new call that other ranks make too is where the program leads.
        callers = callers_by_place(records)
        lone = [
            d
            for d in found
            if d.kind is not DepartureKind.EXTRA or callers[d.actual.place] <= len(d.ranks)
        ]
        found = lone or found
    found = sorted(found, key=lambda each: -each.calls_since)
    if not found or (len({each.ranks for each in found}) > 1 and not found[0].calls_since):
        return None
    first, later = found[0], [each for each in found[1:] if set(each.ranks) - set(found[0].ranks)]
    is_contested = any(each.calls_since or len(each.ranks) * 2 <= len(records) for each in later)
    return replace(first, is_contested=is_contested)
