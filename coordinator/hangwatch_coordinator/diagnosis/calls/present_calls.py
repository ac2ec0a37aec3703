"""Tells from Flight Recorder's list of a rank's calls (its record) which call it waits in.

On a stream, a call holds up those that were queued after it. The exception is a *posted* send or
recv, made with `isend`, `irecv` or in a batch: it does so only if the rank has waited for it or if
they share a communicator, and a record shows neither.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.records import Call, Record
from hangwatch_coordinator.model.stacks import Frame, Stack, user_frame_of

_BLOCKING_TRANSFERS = ("send", "recv", "send_object_list", "recv_object_list")


class PresentCalls(NamedTuple):
    """The unfinished calls that a rank waits in or has queued, as positions in its history."""

    awaited: Sequence[int] = ()
    """One collective, or the sends and receives that it waits for together."""
    is_sure: bool = False
    """The rank cannot go on before all of those have finished."""
    queued: Sequence[int] = ()
    """The calls that cannot begin before then."""


class RankCalls(NamedTuple):
    """A rank's assessment, its record if it has one, and the calls that it waits in."""

    located: Assessment
    record: Record | None
    present: PresentCalls


class AwaitedCollective(NamedTuple):
    """The collective that a rank waits in."""

    call: Call
    sequence: int
    is_sure: bool


class CallsOfRanks:
    """Tells, for each rank of a job, which of its unfinished calls it waits in.

    With `posted_hold`, a posted send or recv is taken to hold up all later calls.
    """

    def __init__(
        self, ranks: Sequence[Assessment], records: Mapping[int, Record], *, posted_hold: bool
    ) -> None:
        self._ranks, self._records, self._posted_hold = ranks, records, posted_hold
        self._awaited: dict[tuple[object, ...], AwaitedCollective | None] = {}
        self._calls: dict[int, RankCalls] = {}

    def __getitem__(self, number: int) -> RankCalls:
        if (calls := self._calls.get(number)) is None:
            located, record = self._by_number[number], self._records.get(number)
            present = self._present(located, record) if record else PresentCalls()
            calls = self._calls[number] = RankCalls(located, record, present)
        return calls

    def get(self, number: int) -> RankCalls | None:
        return self[number] if number in self._by_number else None

    def awaited_collective(self, located: Assessment, record: Record) -> AwaitedCollective | None:
        """Return the collective that a rank waits in, if any. Alike ranks share one answer."""
        history, unfinished = record.history, record.unfinished
        if not unfinished:
            return None
        on_stream = record.groups[history[unfinished[0]].group].on_stream
        key = history, located.stack, on_stream, *unfinished
        if key not in self._awaited:
            awaited, is_sure, _ = self._present(located, record)
            self._awaited[key] = (
                AwaitedCollective(history[awaited[0]], history.sequences[awaited[0]], is_sure)
                if awaited and not history[awaited[0]].is_p2p
                else None
            )
        return self._awaited[key]

    @cached_property
    def _by_number(self) -> dict[int, Assessment]:
        return {each.rank.rank: each for each in self._ranks}

    def _present(self, located: Assessment, record: Record) -> PresentCalls:
        return _present_calls(located.stack, record, posted_hold=self._posted_hold)


def _present_calls(stack: Stack | None, record: Record, *, posted_hold: bool) -> PresentCalls:
    history, unfinished = record.history, record.unfinished
    if not unfinished:
        return PresentCalls()
    if history[unfinished[-1]].is_connecting and all(
        is_posted(history[p]) for p in unfinished[:-1]
    ):
        return PresentCalls(unfinished[-1:], is_sure=True)
    if not record.groups[history[unfinished[0]].group].on_stream:
        return _present_calls_on_cpu(stack, record)
    batch = _first_batch(record)
    if posted_hold or len(batch) == len(unfinished):
        is_sure = not is_posted(history[batch[0]])
        return PresentCalls(batch, is_sure, unfinished[len(batch) :])
    for at, position in enumerate(unfinished):
        if not is_posted(history[position]):
            return PresentCalls([position], True, unfinished[at + 1 :])
    return PresentCalls(unfinished)


def has_calls_behind_posted(record: Record) -> bool:
    """Return whether a rank has queued calls on a stream behind an unfinished posted transfer."""
    if len(record.unfinished) < 2 or not is_posted(first := record.history[record.unfinished[0]]):
        return False
    return record.groups[first.group].on_stream and len(_first_batch(record)) < len(
        record.unfinished
    )


def is_posted(call: Call) -> bool:
    """Return whether a call is a send or recv that returns before it has finished."""
    return call.is_p2p and meaning_of(call.site).call not in _BLOCKING_TRANSFERS


def _first_batch(record: Record) -> Sequence[int]:
    """Return the oldest unfinished call, with the rest of its batch if it is in one."""
    history, unfinished = record.history, record.unfinished
    site, count = _batch_site(history[unfinished[0]]), 1
    while site and count < len(unfinished) and _batch_site(history[unfinished[count]]) == site:
        count += 1
    return unfinished[:count]


def _batch_site(call: Call) -> str:
    """Return where a call's batch was made, or an empty string for a call that is in none."""
    _, found, callers = call.place.partition(" batch_isend_irecv\n")
    return callers if found and call.is_p2p else ""


def _present_calls_on_cpu(stack: Stack | None, record: Record) -> PresentCalls:
    """Return the call that a rank waits in on a CPU backend, where calls overtake one another."""
    history, unfinished = record.history, record.unfinished
    if history[unfinished[-1]].is_p2p:
        return PresentCalls(unfinished[-1:])
    frame = user_frame_of(stack)
    collectives = [position for position in unfinished if not history[position].is_p2p]
    here = [p for p in collectives if frame and _is_on_line(history[p].site, frame)]
    candidates = here or collectives
    is_one_group = len({history[position].group for position in candidates}) == 1
    # A call that another thread made holds this one up only if it is that thread's own wait.
    is_own = bool(here) or not any(history[position].thread for position in candidates)
    return PresentCalls(candidates[:1], is_one_group and is_own)


def _is_on_line(site: Stack | None, frame: Frame) -> bool:
    own = user_frame_of(site)
    return own is not None and own.place == frame.place
