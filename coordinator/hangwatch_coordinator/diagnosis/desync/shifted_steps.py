"""Finds in two ranks' records that each collective pairs one step with another.

A rank that skips a whole step, as for a NaN loss, still pairs each line with the same line. That
is harmless if it only reads on to its next batch. It is a fault if the step counts towards the
end of the loop, because that rank will then leave the loop with fewer calls than its peers.
"""

from typing import NamedTuple

from hangwatch_coordinator.diagnosis.desync.limits import CALLS_WHILE_READ
from hangwatch_coordinator.diagnosis.desync.pairing import JOIN_FILE, shared_groups
from hangwatch_coordinator.diagnosis.desync.stand_ins import has_step
from hangwatch_coordinator.model.desync import Offset
from hangwatch_coordinator.model.records import Call, Record
from hangwatch_coordinator.model.stacks import loops_of


class Shift(NamedTuple):
    """The call of a loop that two ranks make equally often, but at different steps."""

    call: Call
    reaches_back: bool
    """The records hold the time when the ranks were in step, and no call of one rank alone."""


def find_shift(own: Record, theirs: Record, offset: Offset) -> Shift | None:
    """Return the largest call of a loop whose end depends on a step that has the offset."""
    if offset.agreed is None or any(JOIN_FILE in call.place for call in own.history.kinds):
        return None
    in_step_until = max(0, offset.agreed.issued - abs(offset.calls) - CALLS_WHILE_READ)
    for _, one, other in shared_groups(own, theirs):
        shared = sorted(one.calls.keys() & other.calls.keys())
        if not shared or one.places_between(shared) != other.places_between(shared):
            continue
        reaches_back = one.issued_before(shared[0]) <= in_step_until
        # Otherwise the offset may be an old call on a group that only one of them is in.
        if reaches_back or _group_keys(own) == _group_keys(theirs):
            later = {one.calls[n] for n in shared if one.issued_before(n) >= offset.agreed.issued}
            bounded = [call for call in later if _ends_by_steps(call, offset)]
            if bounded:
                return Shift(max(bounded, key=lambda c: (c.elements, c.place)), reaches_back)
    return None


def _group_keys(record: Record) -> set[object]:
    return {group.key for group in record.groups}


def _ends_by_steps(call: Call, offset: Offset) -> bool:
    """Return whether the loop around a call ends by one of the counters that were compared."""
    loops = loops_of(call.site) if call.site else []
    return bool(loops) and has_step(loops[0][0].facts.loop_bounds, offset)
