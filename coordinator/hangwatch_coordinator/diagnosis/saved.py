"""The diagnosis of a dead job's logs and dumps. In these, a rank's silence is evidence too."""

from dataclasses import replace

from hangwatch_coordinator.diagnosis.calls.collectives import match_collectives, records_of
from hangwatch_coordinator.diagnosis.calls.present_calls import is_posted
from hangwatch_coordinator.diagnosis.deaths.first_failure import exit_of
from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.diagnosis.hangs.snapshot import NO_HANG_SHOWN
from hangwatch_coordinator.diagnosis.hangs.wait_graph import build_wait_graph
from hangwatch_coordinator.diagnosis.ranks.culprits import culprit_of
from hangwatch_coordinator.diagnosis.ranks.stack_groups import is_transfer
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.collectives import Edge
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.evidence import NEVER, Rank
from hangwatch_coordinator.model.findings import (
    Culprit,
    Death,
    Diagnosis,
    Finding,
    HeldUp,
    MutualWait,
)
from hangwatch_coordinator.model.saved import Absence, Clue, SavedJob, Sighting, UnplacedEnd
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_coordinator.model.terms import Activity, Cause, Confidence, Kind
from hangwatch_coordinator.model.thresholds import Thresholds

_CAUSES = {ErrorKind.OUT_OF_MEMORY: Cause.OOM_KILL, ErrorKind.NODE_FAILURE: Cause.NODE_LOST}


def diagnose_saved(job: SavedJob, now: float) -> Diagnosis:
    diagnosis = diagnose(job, Thresholds(), now)
    assert diagnosis.fault is not None
    return replace(diagnosis, findings=(_conclusion(job, diagnosis, diagnosis.fault),))


def sighting_of(rank: Rank) -> Sighting:
    assert isinstance(rank.snapshot, Sighting)
    return rank.snapshot


def shows_calls(job: SavedJob) -> bool:
    """Whether the input tells in which calls the ranks timed out.

    A traceback after NCCL's timeout does not: its call may only be queued behind the one that hung.
    """
    return not _has_only_log(job) or job.watchdog is None or job.watchdog.names_calls


def _has_only_log(job: SavedJob) -> bool:
    return not (job.has_records or any(sighting_of(rank).has_stack_dump for rank in job.ranks))


def _may_cross_groups(job: SavedJob) -> bool:
    """Whether ranks may wait for one another across groups, in an order that nothing shows."""
    return _has_only_log(job) and job.watchdog is not None and job.watchdog.has_several_groups


def _conclusion(job: SavedJob, diagnosis: Diagnosis, fault: Finding) -> Finding:
    sightings, unplaced = [sighting_of(rank) for rank in job.ranks], job.unplaced
    if isinstance(fault, Death):
        death = _with_rivals(job, fault)
        return replace(death, confidence=Confidence.UNDECIDED) if job.has_only_exit else death
    if unplaced and not (unplaced.is_timeout or unplaced.has_lost_peer):
        return _unplaced_end(job)
    is_deadlock = isinstance(fault, MutualWait) and fault.kind is Kind.DEADLOCK and shows_calls(job)
    is_deadlock = is_deadlock and not _rests_on_posted_transfer(fault)
    has_timed_out = any(each.has_timed_out for each in sightings)
    if any(each.has_lost_peer for each in sightings) and not has_timed_out:
        is_deadlock = is_deadlock and job.has_records
        if not is_deadlock:
            return _absence(job, diagnosis, Kind.DEATH)
    if is_deadlock and isinstance(fault, MutualWait):
        return _within_evidence(job, fault)
    if isinstance(fault, HeldUp) and fault.suspects and all(a.stack for a in fault.suspects):
        return fault
    if job.has_moved and not has_timed_out:
        return NO_HANG_SHOWN
    if any(each.is_in_call for each in sightings):
        absence = _absence(job, diagnosis, Kind.STALL)
        is_missed = absence.absent or any(each.absent for each in absence.collectives)
        is_whole = isinstance(fault, MutualWait) and job.is_size_known
        is_whole = is_whole and not (is_missed or absence.transfers or _may_cross_groups(job))
        return fault if is_whole and shows_calls(job) else absence
    shows_hang = isinstance(fault, MutualWait | HeldUp) and any(a.stack for a in fault.waiting)
    return _unplaced_end(job) if (unplaced or job.ending) and not shows_hang else fault


def _rests_on_posted_transfer(fault: Finding) -> bool:
    """Whether a collective lacks a rank whose only unfinished calls are posted sends and receives.

    Such a rank need not wait for them. Without its stack, it may be stuck anywhere.
    """
    if not isinstance(fault, MutualWait):
        return False
    absent = {number for each in fault.collectives for number in each.absent}
    return any(
        rank.rank in absent
        and not sighting_of(rank).has_stack_dump
        and (record := rank.record) is not None
        and all(
            record.history[at].site and is_posted(record.history[at]) for at in record.unfinished
        )
        for rank in (member.rank for side in fault.sides for member in side.members)
    )


def _with_rivals(job: SavedJob, death: Death) -> Death:
    ranks = {rank.rank: rank for rank in job.ranks}
    more = [ranks[n] for n in sorted({*job.as_early, *job.alike}.difference(death.blamed))]
    if not more:
        return death
    culprits = (
        Culprit(rank, rank.process.pid, user_frame_of(exit_of(rank).stack)) for rank in more
    )
    later = set(death.failed_later).difference(job.as_early, job.alike)
    return replace(
        death,
        culprits=(*death.culprits, *culprits),
        confidence=Confidence.UNDECIDED if job.as_early else Confidence.LIKELY,
        failed_later=sorted(later),
    )


def _within_evidence(job: SavedJob, deadlock: MutualWait) -> MutualWait:
    sides = deadlock.sides
    # A rank without a place may be anywhere, and a log does not name the peer of a send or recv.
    has_unknown_peer = _has_only_log(job) and any(is_transfer(side.stack) for side in sides)
    is_unplaced = any(side.call is None and side.stack is None for side in sides)
    has_mismatch = any(each.is_mismatched for each in deadlock.collectives)
    if is_unplaced or has_unknown_peer or (_may_cross_groups(job) and not has_mismatch):
        members = [member for side in sides for member in side.members]
        return replace(
            deadlock,
            confidence=Confidence.UNDECIDED,
            suspects=members,
            culprits=tuple(map(culprit_of, members)),
            origin=None,
        )
    calls = {(side.call.operation, side.call.group) for side in sides if side.call}
    if len(calls) > 1 and not any(side.stack for side in sides):
        deadlock = replace(deadlock, cause=Cause.DIVERGENT_CALL)  # They only seem to share a line.
    if job.has_guessed_members and deadlock.confidence is Confidence.CERTAIN:
        return replace(deadlock, confidence=Confidence.LIKELY)
    return deadlock


def _absence(job: SavedJob, diagnosis: Diagnosis, kind: Kind) -> Absence:
    waiting: list[Assessment] = []
    others: list[Assessment] = []
    for each in diagnosis.assessments:
        (waiting if each.activity is Activity.WAITING else others).append(each)
    records = records_of(job)
    graph = build_wait_graph(diagnosis.assessments, records)
    needs = (node.needs or {} for node in graph.nodes)
    behind = {number for each in needs for number, edge in each.items() if edge is Edge.RECORDED}
    recorded = [each for each in others if each.rank.rank in behind]
    absent = recorded or graph.awaited(others)
    collectives = list(dict.fromkeys(node.collective for node in graph.nodes if node.collective))
    if not absent and kind is Kind.STALL:
        # A rank that has only started a send or a receive may have gone on to other work.
        collectives = [
            each for each in match_collectives(records).values() if each.absent
        ] or collectives
        behind = {number for each in collectives for number in each.absent}
        absent = recorded = [
            a for a in waiting if a.rank.rank in behind and _only_transfers(a.rank)
        ]
        blamed_ranks = {each.rank.rank for each in absent}
        waiting = [each for each in waiting if each.rank.rank not in blamed_ranks]
    clue = None
    if job.suspects and not recorded and (job.suspects.clue is Clue.NAMED or not absent):
        clue, named = job.suspects.clue, set(job.suspects.ranks)
        absent = [each for each in diagnosis.assessments if each.rank.rank in named]
        waiting = [each for each in waiting if each.rank.rank not in named]
    may_be_bystander = (
        bool(job.watchdog and job.watchdog.may_have_bystanders) and not job.has_records
    )
    is_alone = len(absent) == 1 and not (job.is_abridged or may_be_bystander)
    # If most ranks are missing from a call, it may be the call that is wrong.
    is_likely = is_alone or clue is Clue.NAMED or 0 < len(recorded) <= len(waiting)
    blamed = absent + waiting if len(recorded) > len(waiting) else absent
    ending = job.ending if kind is Kind.DEATH else None
    return Absence(
        kind=kind,
        cause=_CAUSES.get(ending.kind, Cause.UNKNOWN) if ending else Cause.UNKNOWN,
        confidence=Confidence.LIKELY if is_likely else Confidence.UNDECIDED,
        culprits=tuple(map(culprit_of, blamed)),
        since=NEVER,
        waiting=waiting,
        absent=absent,
        is_recorded=bool(recorded),
        clue=clue,
        collectives=collectives,
        transfers=[
            each
            for node in build_wait_graph(diagnosis.assessments, records, posted_hold=True).nodes
            for each in node.transfers
            if each.counterpart is None
        ],
    )


def _only_transfers(rank: Rank) -> bool:
    record = rank.record
    return record is not None and all(record.history[at].is_p2p for at in record.unfinished)


def _unplaced_end(job: SavedJob) -> UnplacedEnd:
    failure, kind = job.unplaced, Kind.DEATH
    cause = _CAUSES.get(job.ending.kind, Cause.SIGNAL) if job.ending else Cause.UNKNOWN
    if failure and failure.is_timeout:
        kind, cause = Kind.STALL, Cause.UNKNOWN
    elif failure and failure.has_lost_peer:
        cause = Cause.UNKNOWN if cause is Cause.SIGNAL else cause
    elif failure and cause is not Cause.OOM_KILL:
        cause = Cause.SIGNAL if (failure.code or 0) < 0 else Cause.EXIT
    is_from_outside = failure is None and cause is Cause.SIGNAL
    confidence = Confidence.LIKELY if is_from_outside else Confidence.UNDECIDED
    return UnplacedEnd(kind=kind, cause=cause, confidence=confidence, culprits=(), since=NEVER)
