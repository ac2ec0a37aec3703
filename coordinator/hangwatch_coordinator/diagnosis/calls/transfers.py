"""Finds the ranks that a send or a recv needs, by looking for its counterpart at its peer."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.calls.limits import COMPARED_CALLS
from hangwatch_coordinator.diagnosis.calls.present_calls import CallsOfRanks, RankCalls, is_posted
from hangwatch_coordinator.model.collectives import Edge, UnmatchedTransfer
from hangwatch_coordinator.model.evidence import GpuActivity
from hangwatch_coordinator.model.records import Call, GroupKey, Record
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Wait

_OPPOSITE = {"send": "recv", "recv": "send"}


class TransferNeeds(NamedTuple):
    """The peers that a rank's sends and receives wait for, and what the records show of those."""

    needs: dict[int, Edge]
    unmatched: list[UnmatchedTransfer]


def needs_of_transfers(waiter: RankCalls, ranks: CallsOfRanks) -> TransferNeeds | None:
    """Return whom a rank's sends and receives wait for, or None if that is not known."""
    number, found = waiter.located.rank.rank, TransferNeeds({}, [])
    transfers = list(_awaited_transfers(waiter))
    if not transfers:
        return None
    for key, call in transfers:
        if call.peer is None:
            return None
        peer = ranks.get(call.peer)
        if peer and key and _records_transfers(waiter, key) and _records_transfers(peer, key):
            unmatched = _unmatched(number, call, key, peer)
            is_over = unmatched and _has_peer_finished_its_half(waiter, call, key, peer)
            if unmatched and not is_over:
                edge = min(_edge_by_waiter(waiter, call), _edge_by_peer(unmatched, key, peer))
                edge = min(edge, Edge.QUEUED) if is_over is None else edge
                found.needs[call.peer] = max(edge, found.needs.get(call.peer, edge))
                found.unmatched.append(unmatched)
        elif not (peer and any(_answers(each, call, number) for _, each in _begun(peer))):
            found.needs.setdefault(call.peer, Edge.INFERRED)
    return found


def _awaited_transfers(rank: RankCalls) -> Iterator[tuple[GroupKey | None, Call]]:
    """Yield the sends and receives that a rank waits in, by its record or else by its stack."""
    if (record := rank.record) and rank.present.awaited:
        calls = (record.history[position] for position in rank.present.awaited)
        yield from ((record.groups[call.group].key, call) for call in calls if call.is_p2p)
    elif operation := transfer_in(rank.located.stack):
        yield None, Call(0, operation, is_p2p=True, peer=rank.located.thread.peer)


def _begun(rank: RankCalls) -> Iterator[tuple[GroupKey | None, Call]]:
    """Yield a rank's unfinished sends and receives that are not queued behind another call."""
    if (record := rank.record) and record.unfinished:
        begun = record.unfinished[: len(record.unfinished) - len(rank.present.queued)]
        calls = (record.history[position] for position in begun)
        yield from ((record.groups[call.group].key, call) for call in calls if call.is_p2p)
    else:
        yield from _awaited_transfers(rank)


def _records_transfers(rank: RankCalls, key: GroupKey) -> bool:
    """Return whether a rank's record shows all its transfers, which a CPU backend's does not."""
    index = rank.record.index_of(key) if rank.record else None
    return rank.record is not None and index is not None and rank.record.groups[index].on_stream


def _answers(theirs: Call, call: Call, number: int) -> bool:
    """Return whether a peer's call is the opposite of this one, which rank `number` has made."""
    if theirs.is_connecting and call.is_connecting:  # Any call between them makes the communicator.
        return theirs.peer == number
    return theirs.operation == _OPPOSITE.get(call.operation) and theirs.peer in (number, None)


def _unmatched(number: int, call: Call, key: GroupKey, peer: RankCalls) -> UnmatchedTransfer | None:
    """Return a send or recv as unmatched, or None if the peer has begun a call that fits it."""
    assert peer.record is not None
    begun = [each for group, each in _begun(peer) if group == key and _answers(each, call, number)]
    if begun:
        fits = call.is_connecting or any(_has_same_size(each, call) for each in begun)
        return None if fits else UnmatchedTransfer(number, call, begun[0])
    for position in peer.present.queued:
        later = peer.record.history[position]
        if peer.record.groups[later.group].key == key and _answers(later, call, number):
            return UnmatchedTransfer(number, call, later, is_queued=True)
    return UnmatchedTransfer(number, call, None)


def _has_peer_finished_its_half(
    waiter: RankCalls, call: Call, key: GroupKey, peer: RankCalls
) -> bool | None:
    """Return whether the peer has already finished the opposite of each call that is awaited.

    It may have: a small send finishes into a buffer, and the parts of a batch are noted as finished
    together. The two records begin at different moments, so both are counted from a collective that
    they share. Without one, the answer is None unless the peer has finished no such call.
    """
    ours, theirs, awaited = waiter.record, peer.record, waiter.present.awaited
    assert ours is not None and theirs is not None
    index, number = theirs.index_of(key), waiter.located.rank.rank

    def count_answers(start: int) -> int:
        finished = set(range(start, len(theirs.history))).difference(theirs.unfinished)
        calls = (theirs.history[position] for position in finished)
        return sum(each.group == index and _answers(each, call, number) for each in calls)

    for start in range(awaited[0] - 1, max(-1, awaited[0] - COMPARED_CALLS), -1):
        if (their_start := _same_collective(ours, start, theirs)) is not None:
            made = (ours.history[position] for position in range(start, awaited[-1] + 1))
            needed = sum(each.is_p2p and _route_of(each) == _route_of(call) for each in made)
            return needed <= count_answers(their_start)
    return None if count_answers(max(0, len(theirs.history) - COMPARED_CALLS)) else False


def _route_of(call: Call) -> tuple[int, str, int | None]:
    return call.group, call.operation, call.peer


def _same_collective(ours: Record, position: int, theirs: Record) -> int | None:
    """Return where the other record has the call at this position, if that is a collective."""
    call, sequence = ours.history[position], ours.history.sequences[position]
    index = None if call.is_p2p else theirs.index_of(ours.groups[call.group].key)
    return None if index is None else theirs.history.position_of(index, sequence)


def _has_same_size(theirs: Call, call: Call) -> bool:
    is_known = theirs.dtype and call.dtype and not theirs.is_connecting
    return not is_known or (theirs.elements, theirs.dtype) == (call.elements, call.dtype)


def _edge_by_waiter(waiter: RankCalls, call: Call) -> Edge:
    """Return how sure it is that the rank cannot go on without its peer's opposite call.

    A call behind a kernel has yet to run, and a small send may then finish into a buffer. A posted
    call makes the GPU spin like any other, but the host may be waiting for something else.
    """
    located, _, present = waiter
    activities = {gpu.activity for gpu in located.rank.gpus}
    if not present.is_sure:
        waits = meaning_of(located.stack).wait in (*WAITS_ON_PEERS, Wait.DEVICE)
        return Edge.QUEUED if waits or present.queued else Edge.INFERRED
    is_receiving = call.operation == "recv" and GpuActivity.COMPUTING not in activities
    is_held = call.is_connecting or is_receiving or GpuActivity.SPINNING in activities
    return Edge.RECORDED if is_held else Edge.QUEUED


def _edge_by_peer(unmatched: UnmatchedTransfer, key: GroupKey, peer: RankCalls) -> Edge:
    """Return how sure it is that the peer's own wait keeps it from making the opposite call.

    Calls between two ranks on one group always share a communicator, which keeps their order.
    """
    if unmatched.counterpart is None:
        return Edge.RECORDED
    is_behind = unmatched.is_queued and any(
        group == key and ahead.peer == unmatched.rank and not is_posted(ahead)
        for group, ahead in _awaited_transfers(peer)
    )
    return Edge.RECORDED if is_behind else Edge.QUEUED


@lru_cache(maxsize=64)
def transfer_in(stack: Stack | None) -> str | None:
    """Return "send" or "recv" if the stack is inside such a call."""
    call = meaning_of(stack).call
    return next((name for name in _OPPOSITE if name in call), None)
