"""Finds in two ranks' records the collectives that have paired up with calls from other lines.

Neither sign is enough alone. Ranks that count their steps differently have an offset, and a rank
that stands in for a call with a dummy pairs two lines. A desync has both, from the same moment.
So has a dummy call for a batch that was not counted, which `stand_ins.py` tells apart.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.calls.call_pattern import pattern_of
from hangwatch_coordinator.diagnosis.calls.limits import HABIT
from hangwatch_coordinator.diagnosis.desync.limits import CALLS_WHILE_READ, SHIFTED_SHARE
from hangwatch_coordinator.diagnosis.desync.stand_ins import is_stand_in
from hangwatch_coordinator.diagnosis.ranks.stack_groups import are_alternatives
from hangwatch_coordinator.model.desync import Offset
from hangwatch_coordinator.model.records import Call, Group, Record

JOIN_FILE = "distributed/algorithms/join.py"


class Crossing(NamedTuple):
    """The first collective of a group that a suspect and a peer made from different lines."""

    group: Group
    sequence: int
    own: Call
    theirs: Call
    issued: int
    """How many calls the suspect had made before it."""
    total: int
    """How many such collectives the records hold."""
    is_origin: bool
    """It is where the offset arose, and no mere consequence."""
    has_suspect_left: bool | None
    """Whether the suspect left its pattern there, or the peer. None if that does not show."""


class GroupCalls:
    """A rank's collectives on one group, by their numbers."""

    def __init__(self, record: Record, group: int) -> None:
        self.record, history = record, record.history
        collectives = [at for at in range(len(history)) if not history[at].is_p2p]
        self._issued = {at: n for n, at in enumerate(collectives, record.issued - len(collectives))}
        self.positions = {
            history.sequences[at]: at for at in collectives if history[at].group == group
        }
        self.calls = {number: history[position] for number, position in self.positions.items()}
        self.places = {call.place for call in self.calls.values()}

    def issued_before(self, sequence: int) -> int:
        return self._issued[self.positions[sequence]]

    def places_between(self, sequences: Sequence[int]) -> list[str]:
        """Return the places of its calls on all groups, from the first of these to the last."""
        positions = range(self.positions[sequences[0]], self.positions[sequences[-1]] + 1)
        return [self.record.history[position].place for position in positions]

    def is_surprise(self, sequence: int) -> bool:
        position = self.positions[sequence]
        return pattern_of(self.record.history).has_surprise(position - 1, position)

    def has_left(self, sequence: int, other: "GroupCalls", lead: int) -> bool:
        """Return whether it alone left its pattern at a collective. It has `lead` more calls.

        A rare call, as for the log, surprises on both ranks, each at its own number.
        """
        twin = other.calls.get(sequence - lead)
        is_shared = twin is not None and twin.place == self.calls[sequence].place
        if is_shared and other.is_surprise(sequence - lead):
            return False
        return self.is_surprise(sequence) and not other.is_surprise(sequence)


def find_crossing(own: Record, theirs: Record, offset: Offset) -> Crossing | None:
    """Return the earliest wrong pairing that goes with an offset, on any group of both ranks."""
    found = (_on_group(*each, offset) for each in shared_groups(own, theirs))
    return min(filter(None, found), key=lambda each: each.issued, default=None)


def shared_groups(own: Record, theirs: Record) -> Iterator[tuple[Group, GroupCalls, GroupCalls]]:
    """Yield each group that both records cover, with the calls of each on it."""
    for index, group in enumerate(own.groups):
        if group.has_calls and (other := theirs.index_of(group.key)) is not None:
            yield group, GroupCalls(own, index), GroupCalls(theirs, other)


def _on_group(group: Group, own: GroupCalls, theirs: GroupCalls, offset: Offset) -> Crossing | None:
    shared = sorted(own.calls.keys() & theirs.calls.keys())
    slack = abs(offset.calls) + CALLS_WHILE_READ
    in_step_until = offset.agreed.issued - slack if offset.agreed else 0
    crossed = _newly_crossed(own, theirs, shared, in_step_until)
    sites = {(own.calls[each].site, theirs.calls[each].site) for each in crossed}
    if all(is_stand_in(a, b, offset) or is_stand_in(b, a, offset) for a, b in sites):
        return None
    first, issued = crossed[0], own.issued_before(crossed[0])
    reaches_back = own.issued_before(shared[0]) <= max(0, in_step_until) or len(crossed) == 1
    has_left = None
    if offset.agreed and reaches_back:
        if own.has_left(first, theirs, offset.calls):
            has_left = True
        elif theirs.has_left(first, own, -offset.calls):
            has_left = False
    is_origin = has_left is not None and issued <= offset.differed.issued + slack
    is_shifted = len(crossed) >= HABIT and _is_shifted(own, theirs, first, offset.calls)
    if not (is_origin or is_shifted):
        return None
    calls = own.calls[first], theirs.calls[first]
    return Crossing(group, first, *calls, issued, len(crossed), is_origin, has_left)


def _newly_crossed(
    own: GroupCalls, theirs: GroupCalls, shared: Sequence[int], in_step_until: int
) -> list[int]:
    """Return the collectives that pair two lines which did not pair while the ranks were in step.

    Lines that each rank has to itself, as in `if rank == 0: ... else: ...`, belong together.
    """
    crossed, usual = [], set()
    for sequence in shared:
        one, other = own.calls[sequence], theirs.calls[sequence]
        if one.place == other.place or not (one.place and other.place):
            continue
        pair = frozenset((one.place, other.place))
        if own.issued_before(sequence) < in_step_until:
            usual.add(pair)
        elif (
            pair not in usual
            and (one.place in theirs.places or other.place in own.places)
            and not any(JOIN_FILE in place for place in pair)
            and not are_alternatives(one.site, other.site)
        ):
            crossed.append(sequence)
    return crossed


def _is_shifted(own: GroupCalls, theirs: GroupCalls, first: int, calls: int) -> bool:
    """Return whether the suspect makes the peer's calls, but each so many collectives later."""
    alike = [
        own.calls[sequence + calls].place == call.place
        for sequence, call in theirs.calls.items()
        if sequence > first + abs(calls) and sequence + calls in own.calls
    ]
    return bool(alike) and sum(alike) >= SHIFTED_SHARE * len(alike)
