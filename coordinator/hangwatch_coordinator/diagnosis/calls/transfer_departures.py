"""Finds the rank whose sends and receives left their pattern, among ranks that wait for each other.

Sends and receives have no numbers that compare between ranks, and a pipeline's schedule changes
its rhythm all the time. So only an order or a size that a rank has never had before counts.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from hangwatch_coordinator.diagnosis.calls.call_pattern import pattern_of
from hangwatch_coordinator.diagnosis.calls.collectives import signature
from hangwatch_coordinator.diagnosis.calls.limits import HABIT, RUN_CALLS, STUDIED_HISTORIES
from hangwatch_coordinator.diagnosis.calls.present_calls import is_posted
from hangwatch_coordinator.model.collectives import Departure, DepartureKind
from hangwatch_coordinator.model.records import Call, Record


def find_transfer_departure(
    numbers: Iterable[int], records: Mapping[int, Record], awaited: Mapping[int, Call]
) -> Departure | None:
    """Return the new order or size of sends and receives that only some of these ranks have."""
    studied = list(itertools.islice(filter(records.__contains__, numbers), STUDIED_HISTORIES))
    found = {
        number: departure
        for number in studied
        if (
            departure := _new_order(records[number])
            or _new_size(records[number], awaited.get(number))
        )
    }
    ways = {(each.kind, each.call.place) for each in found.values()}
    if len(ways) != 1 or len(found) == len(studied):
        return None
    first = next(iter(found.values()))
    return replace(first, ranks=tuple(sorted(found))) if first.call.is_p2p else None


def has_new_calls(record: Record, awaited: Call | None) -> bool:
    """Return whether the calls that led to a rank's wait never came in that order before.

    Those are the calls from its last finished collective to the first that surely blocks it.
    """
    history, unfinished = record.history, record.unfinished
    if not unfinished:
        return False
    end = next((p for p in unfinished if not is_posted(history[p])), len(history) - 1) + 1
    before = (p for p in range(unfinished[0] - 1, -1, -1) if not history[p].is_p2p)
    start = next(before, None)
    if start is None or history.calls[:start].count(history.calls[start]) < HABIT:
        start = max(start or 0, unfinished[0] - RUN_CALLS)
    numbers: dict[tuple[str, str, int | None], int] = {}
    letters = [chr(numbers.setdefault(_line_of(kind), len(numbers))) for kind in history.kinds]
    text = "".join(letters[kind] for kind in history.calls)
    return text.find(text[start:end]) == start or _new_size(record, awaited) is not None


def _new_order(record: Record) -> Departure | None:
    """Return the first call in a new order that lies within one period of the rank's wait."""
    history, unfinished = record.history, record.unfinished
    stuck_at = unfinished[0] if unfinished else len(history) - 1
    held_at = next((p for p in unfinished if not is_posted(history[p])), len(history))
    for each in pattern_of(history, with_transfers=True).breaks:
        period = each.position - each.expected
        if not each.is_new or not stuck_at - period < each.position <= min(
            held_at, stuck_at + period
        ):
            continue
        expected, actual = history[each.expected], history[each.position]
        kind = DepartureKind.SKIPPED if each.is_skip else DepartureKind.EXTRA
        following = history[min(each.position + 1, len(history) - 1)]
        if each.is_skip and _line_of(following) == _line_of(expected):
            kind = DepartureKind.REORDERED
        return _departure(kind, record, expected, actual, each.times)
    return None


def _new_size(record: Record, call: Call | None) -> Departure | None:
    """Return a departure if the awaited call's line has always had one other size."""
    if call is None or not call.is_p2p or not record.unfinished:
        return None
    earlier = (record.history[position] for position in range(record.unfinished[0]))
    alike = [each for each in earlier if _line_of(each) == _line_of(call)]
    sizes = set(map(signature, alike))
    if len(alike) < HABIT or len(sizes) > 1 or signature(call) in sizes or call.is_connecting:
        return None
    return _departure(DepartureKind.RESHAPED, record, alike[0], call, len(alike))


def _line_of(call: Call) -> tuple[str, str, int | None]:
    """Return what tells a call from others, apart from its size."""
    return call.operation, call.place, call.peer


def _departure(
    kind: DepartureKind, record: Record, expected: Call, actual: Call, times: int
) -> Departure:
    group = record.groups[(actual if kind is DepartureKind.EXTRA else expected).group]
    return Departure(kind, (), expected, actual, group, None, times, 0)
