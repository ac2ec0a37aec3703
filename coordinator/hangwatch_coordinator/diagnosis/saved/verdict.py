"""Gives the verdict on saved files: that of the live rules, as far as the files bear it out."""

from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.diagnosis.calls.present_calls import is_posted
from hangwatch_coordinator.diagnosis.deaths.first_failure import exit_of
from hangwatch_coordinator.diagnosis.ranks.culprits import culprit_of
from hangwatch_coordinator.diagnosis.ranks.snapshot import is_on_plain_line
from hangwatch_coordinator.diagnosis.ranks.stack_groups import is_transfer
from hangwatch_coordinator.diagnosis.saved.absence import find_absence, find_unplaced_end
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.findings import (
    Culprit,
    Death,
    Finding,
    MutualWait,
    NoHangShown,
    Stall,
)
from hangwatch_coordinator.model.saved import SavedJob, snapshot_of
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_coordinator.model.terms import Activity, Cause, Confidence, Kind
from hangwatch_coordinator.model.waits import WaitGraph

_NO_HANG_SHOWN = NoHangShown(
    kind=Kind.STALL, cause=Cause.UNKNOWN, confidence=Confidence.UNDECIDED, culprits=(), since=NEVER
)


def verdict_on_saved(
    job: SavedJob, fault: Finding | None, assessments: Sequence[Assessment], graph: WaitGraph
) -> Finding:
    """Return the one finding for a saved job, given the death or hang that the live rules found.

    There always is one, and it is due at once.
    """
    fault = _limited(job, fault, assessments)
    if isinstance(fault, Death):
        return _with_other_failures(job, fault)
    if job.has_only_stacks:
        return fault
    if job.unplaced and not (job.unplaced.is_timeout or job.unplaced.has_lost_peer):
        return find_unplaced_end(job)
    snapshots, has_timed_out = [snapshot_of(rank) for rank in job.ranks], bool(job.timed_out)
    has_died = any(each.has_lost_peer for each in snapshots) and not has_timed_out
    if (
        isinstance(fault, MutualWait)
        and _is_deadlock(job, fault)
        and (job.has_records or not has_died)
    ):
        return _limited_deadlock(job, fault)
    if has_died:
        return find_absence(job, assessments, graph, Kind.DEATH)
    if isinstance(fault, Stall) and fault.suspects and all(a.stack for a in fault.suspects):
        return fault
    if job.has_moved and not has_timed_out:
        return _NO_HANG_SHOWN
    if any(each.is_in_call for each in snapshots):
        absence = find_absence(job, assessments, graph, Kind.STALL)
        lacks_a_rank = (
            absence.absent or absence.transfers or any(c.absent for c in absence.collectives)
        )
        shows_all = job.is_size_known and job.shows_calls and not job.may_cross_groups
        return (
            fault if isinstance(fault, MutualWait) and shows_all and not lacks_a_rank else absence
        )
    shows_hang = isinstance(fault, MutualWait | Stall) and any(a.stack for a in fault.waiting)
    return find_unplaced_end(job) if (job.unplaced or job.ending) and not shows_hang else fault


def _limited(job: SavedJob, fault: Finding | None, assessments: Sequence[Assessment]) -> Finding:
    """Return the fault if one moment can show it. Only every rank's record makes it certain."""
    waiting = [each for each in assessments if each.activity is Activity.WAITING]
    blocked = [each for each in assessments if each.activity is Activity.BLOCKED]
    shows_a_wait = blocked or any(map(_surely_waits, waiting))
    if fault is None or not (
        shows_a_wait or fault.cause is Cause.RANK_EXITED or fault.kind is Kind.DEATH
    ):
        return _NO_HANG_SHOWN
    confidence, is_recorded = fault.confidence, job.has_records and all(r.record for r in job.ranks)
    if confidence is Confidence.CERTAIN and not (is_recorded and isinstance(fault, MutualWait)):
        confidence = Confidence.LIKELY
    if fault.cause is Cause.UNKNOWN and len(blocked) > len(waiting):
        confidence = Confidence.UNDECIDED  # With no source, `work.wait()` and a lock look alike.
    return replace(fault, confidence=confidence, is_due=True)


def _surely_waits(waiting: Assessment) -> bool:
    """Return whether more shows its wait than one dump of it running on a plain line."""
    snapshot = snapshot_of(waiting.rank)
    return snapshot.is_in_call or snapshot.times_dumped > 1 or not is_on_plain_line(waiting)


def _with_other_failures(job: SavedJob, death: Death) -> Death:
    """Return the death, also blamed on the ranks that failed alike or maybe as early."""
    others = sorted({*job.as_early, *job.alike}.difference(death.blamed))
    if others:
        ranks = {rank.rank: rank for rank in job.ranks}
        culprits = (
            Culprit(rank, rank.process.pid, user_frame_of(exit_of(rank).stack))
            for rank in map(ranks.__getitem__, others)
        )
        later = sorted(set(death.failed_later).difference(others))
        death = replace(death, culprits=(*death.culprits, *culprits), failed_later=later)
    is_open = job.has_only_exit or (others and job.as_early)
    return replace(death, confidence=Confidence.UNDECIDED) if is_open else death


def _is_deadlock(job: SavedJob, wait: MutualWait) -> bool:
    """Return whether it is a deadlock, and the files show the calls that make it one.

    They do not if a collective lacks a rank whose only unfinished calls are posted sends and
    receives. Such a rank need not wait for them, and without its stack it may be stuck anywhere.
    """
    absent = {number for each in wait.collectives for number in each.absent}
    has_only_posted = any(
        rank.rank in absent
        and not snapshot_of(rank).has_stack_dump
        and (record := rank.record) is not None
        and all(
            record.history[at].site and is_posted(record.history[at]) for at in record.unfinished
        )
        for rank in (member.rank for side in wait.sides for member in side.members)
    )
    return wait.kind is Kind.DEADLOCK and job.shows_calls and not has_only_posted


def _limited_deadlock(job: SavedJob, deadlock: MutualWait) -> MutualWait:
    """Return the deadlock with no more blame than a log, or guessed members, can support."""
    sides = deadlock.sides
    # A rank without a place may be anywhere, and a log does not name the peer of a send or recv.
    has_unknown_peer = job.has_only_log and any(is_transfer(side.stack) for side in sides)
    is_unplaced = any(side.call is None and side.stack is None for side in sides)
    has_mismatch = any(each.is_mismatched for each in deadlock.collectives)
    if is_unplaced or has_unknown_peer or (job.may_cross_groups and not has_mismatch):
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
