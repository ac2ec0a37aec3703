"""Puts into words what the ranks' records show."""

from collections import defaultdict
from collections.abc import Sequence

from hangwatch_coordinator.diagnosis.calls.collectives import signature
from hangwatch_coordinator.explain import phrases
from hangwatch_coordinator.explain.wording import counted, listing, ranges, ranks_phrase, sentence
from hangwatch_coordinator.model.assessment import Assessment, StackGroup
from hangwatch_coordinator.model.collectives import (
    Departure,
    DepartureKind,
    GroupConflict,
    KeyDifference,
    MatchedCollective,
    UnmatchedTransfer,
)
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.records import Call, Group
from hangwatch_coordinator.model.saved import SavedJob
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_proto.address import Address

_SHOWN = 3
_QUEUED = ", which cannot start until an earlier call has finished"
_CONNECTING = "still waiting for the communicator to be made"


def describe_call(call: Call, *, with_size: bool = True) -> str:
    """Name a call, as in `all_reduce of 8 floats`."""
    has_size = with_size and call.dtype
    return call.operation + (
        f" of {call.elements} {call.dtype}{'s' * (call.elements != 1)}" if has_size else ""
    )


def call_at(call: Call) -> str:
    """Name a call and its line, as in `all_reduce at train.py:12`."""
    return call.operation + phrases.at(user_frame_of(call.site))


def group_name(group: Group) -> str:
    """Name a process group, as in `group 0` or `group 3 (mesh_tp, ranks 2-3)`."""
    if group.name == "0" or not group.members:
        return f"group {group.name}"
    about = filter(None, [group.description, f"ranks {ranges(group.ranks(), 4)}"])
    return f"group {group.name[:8]} ({', '.join(about)})"


def collective_lines(
    collectives: Sequence[MatchedCollective], job: Job, sides: Sequence[StackGroup] = ()
) -> list[str]:
    """Say for each stuck collective which ranks called what, and which never called it.

    `sides` tell which call each rank waits in, which may be an earlier one than these.
    """
    ordered = sorted(collectives, key=lambda each: (each.group.name, each.group.members))
    is_from_log = isinstance(job, SavedJob) and not job.has_records
    source = "NCCL's watchdog" if is_from_log else "Flight Recorder"
    return [f"{source}, {_collective_line(each, sides)}" for each in ordered[:_SHOWN]]


def _collective_line(collective: MatchedCollective, sides: Sequence[StackGroup]) -> str:
    did: dict[str, list[int]] = defaultdict(list)
    elsewhere = {n for side in sides if _waits_elsewhere(side, collective) for n in side.numbers}
    queued = elsewhere.difference(collective.finished)
    for call, ranks in collective.calls:
        has_size = bool(signature(call)[2])
        called = f"called {describe_call(call, with_size=has_size) or 'it'}"
        if call.is_connecting:
            did[f"{called}, {_CONNECTING}"] += ranks
            continue
        for number in ranks:
            did[called + _QUEUED if number in queued else called].append(number)
    if collective.absent:
        did["never called it"] = collective.absent
    fewest_first = sorted(did.items(), key=lambda item: (len(item[1]), item[0]))[:_SHOWN]
    told = "; ".join(f"{ranks_phrase(ranks)} {text}" for text, ranks in fewest_first)
    name = group_name(collective.group)
    return f"collective {collective.sequence} on {name}: {told}."


def _waits_elsewhere(side: StackGroup, collective: MatchedCollective) -> bool:
    record, call = side.members[0].rank.record, side.call
    if record is None or call is None or not collective.group.on_stream:
        return False
    return call.is_p2p or record.groups[call.group].key != collective.group.key


def transfer_lines(transfers: Sequence[UnmatchedTransfer]) -> list[str]:
    """Say for each stuck send or recv what its peer has done."""
    # A send and a recv of different sizes are each other's counterpart, and need one line.
    told = (t for t in transfers if t.is_queued or not t.counterpart or t.call.operation == "send")
    ordered = sorted(told, key=lambda each: each.rank)
    lines = dict.fromkeys(f"Flight Recorder: {_transfer_line(each)}." for each in ordered)
    return list(lines)[:_SHOWN]


def _transfer_line(transfer: UnmatchedTransfer) -> str:
    call, counterpart = transfer.call, transfer.counterpart
    direction, opposite = ("to", "recv") if call.operation == "send" else ("from", "send")
    made = f"rank {transfer.rank} called {describe_call(call)} {direction} rank {call.peer}"
    if counterpart is None:
        made += f", {_CONNECTING}" * call.is_connecting
        return f"{made}; rank {call.peer} has no matching {opposite} under way"
    if transfer.is_queued:
        return (
            f"{made}; rank {call.peer} has called the matching {opposite}, but that cannot start "
            "until its earlier call has finished"
        )
    return f"{made}; rank {call.peer} called {describe_call(counterpart)}"


def run_ahead_lines(sides: Sequence[StackGroup]) -> list[str]:
    """Say why a rank's stack is not on the line of its recorded call, which looks like an error."""
    for side in sides[:_SHOWN]:
        member = side.members[0]
        called_at, now_at = user_frame_of(side.stack), user_frame_of(member.stack)
        is_own_call = side.call is not None and not side.call.thread
        if is_own_call and called_at and now_at and called_at.place != now_at.place:
            named = phrases.numbers_of([m for m in side.members if m.stack == member.stack])
            queued = f"only queued the call at {called_at.place}"
            return [sentence(f"{named} {queued}, and then ran on to {now_at.place}")]
    return []


def missing_record_lines(assessments: Sequence[Assessment]) -> list[str]:
    """Say which ranks have no record, and why."""
    lines = []
    failed = [each for each in assessments if each.rank.calls_error or each.rank.record_error]
    if unrecorded := [each for each in failed if each.rank.calls_error]:
        numbers = [each.rank.rank for each in unrecorded]
        lines.append(unrecorded_calls_sentence(numbers, unrecorded[0].rank.calls_error))
    if lacking := [each for each in failed if each.rank.record_error and not each.rank.record]:
        reason = lacking[0].rank.record_error.rstrip(".")
        lines.append(
            f"The last collectives of {phrases.numbers_of(lacking)} could not be read: {reason}. "
            "Only stacks were used."
        )
    return lines


def unrecorded_calls_sentence(ranks: Sequence[int], reason: str) -> str:
    return (
        f"Calls of {ranks_phrase(ranks)} go unrecorded: {reason}. Hangs are diagnosed from "
        "stacks alone."
    )


def departure_phrase(departure: Departure) -> str:
    """Say what the ranks did, as in `skipped backward`, unless their present call shows it."""
    call, since = call_at(departure.call), departure.calls_since
    ago = f", {counted(since, 'collective')} ago" if since else ""
    if departure.kind is DepartureKind.SKIPPED:
        return f"skipped {call}{ago}"
    if departure.kind is DepartureKind.REORDERED:
        what = "made two calls" if departure.call.is_p2p else "made its calls on two process groups"
        return f"{what} in another order than before"
    if departure.kind is DepartureKind.ONE_SIDED:
        return f"alone called {call}{ago.replace(',', ', first', 1)}"
    return f"made an extra {call}{ago}" if departure.kind is DepartureKind.EXTRA and since else ""


def departure_line(departure: Departure) -> str:
    """Say what the ranks' earlier calls had led to expect."""
    named, expected = ranks_phrase(departure.ranks), departure.expected
    if departure.kind is DepartureKind.RESHAPED:
        return f"The last {departure.times:,} times, that line called {describe_call(expected)}."
    if departure.kind is DepartureKind.ONE_SIDED:
        return sentence(f"that call of {named} was paired with the others' {call_at(expected)}")
    if departure.kind is DepartureKind.REORDERED and not expected.is_p2p:
        return sentence(
            f"{named} queued {call_at(expected)} on {group_name(departure.group)} behind a call "
            f"on another group. The last {counted(departure.times, 'time')}, it came first"
        )
    return sentence(
        f"{named} called {call_at(departure.actual)} when {call_at(expected)} was due. Until "
        f"then, the calls had come in the same order {counted(departure.times, 'time')}"
    )


def key_summary(key: KeyDifference, suspects: Sequence[Assessment]) -> str:
    """Say which ranks logged a value with `sync_dist`, and which did not."""
    named, value = phrases.who_of(suspects), f'"{key.value.key}"'
    having, lacking = ranks_phrase(key.having), ranks_phrase(key.lacking)
    if suspects and suspects[0].rank.rank in key.having:
        return f"{named} logged {value} with sync_dist, and {lacking} did not"
    return f"{named} did not log {value}, which {having} logged with sync_dist"


def conflict_summary(conflict: GroupConflict) -> str:
    """Say how the ranks' arguments for one process group differ."""
    if conflict.shared_rank is not None:
        named = ranks_phrase(conflict.versions[0][1])
        return f"{named} all passed rank={conflict.shared_rank} to init_process_group"
    if conflict.is_about_store:
        versions = conflict.versions
        places = [
            f"{Address(g.store_host, g.store_port)} on {ranks_phrase(r)}" for g, r in versions
        ]
        if len({group.store_port for group, _ in versions}) > 1:
            return f"the ranks were given different ports to meet at: {listing(places, _SHOWN)}"
        return f"a loopback address means another host on each node: {listing(places, _SHOWN)}"
    if conflict.is_default_group:
        sizes = [f"{g.size} on {ranks_phrase(ranks)}" for g, ranks in conflict.versions]
        tail = "" if len(sizes) > 1 else ", which is more than the job has"
        return f"init_process_group was given a world_size of {listing(sizes)}{tail}"
    members = [
        f"group {group.name[:8]} is {ranks_phrase(list(group.ranks()))} on {ranks_phrase(ranks)}"
        for group, ranks in conflict.versions
    ]
    return f"the ranks' calls of new_group do not match: {listing(members)}"
