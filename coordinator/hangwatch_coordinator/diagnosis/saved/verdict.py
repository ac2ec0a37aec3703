"""Chooses the verdict on saved files: the rules' own finding, or what the ranks' silence shows.

The rules' finding stands if the files hold all that it rests on. Otherwise the ranks that the files
leave out matter more, and `absence.py` names them.
"""

from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.diagnosis.calls.present_calls import is_posted
from hangwatch_coordinator.diagnosis.saved.absence import find_absence, find_unplaced_end
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.findings import (
    Death,
    Finding,
    MutualWait,
    NoHangShown,
    Stall,
)
from hangwatch_coordinator.model.saved import SavedJob, snapshot_of
from hangwatch_coordinator.model.terms import Activity, Cause, Confidence, FaultOf, Kind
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
    is_shown = fault is not None and _is_shown(fault, assessments)
    fault = replace(fault, is_due=True) if fault and is_shown else _NO_HANG_SHOWN
    if isinstance(fault, Death) or job.has_only_stacks:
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
        return fault
    # A call that failed for a reason which the log gives points at no silent rank.
    reasons = [line.error for line in job.error_lines if line.error.fault_of is not FaultOf.UNKNOWN]
    if any(has_died or each.kind is ErrorKind.CALLS_DIFFER for each in reasons):
        return find_unplaced_end(job)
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
    has_ended = job.unplaced or job.ending or job.error_lines
    return find_unplaced_end(job) if has_ended and not shows_hang else fault


def _is_shown(fault: Finding, assessments: Sequence[Assessment]) -> bool:
    """Return whether one moment shows the fault: a rank has ended, is blocked or waits."""
    if fault.kind is Kind.DEATH or fault.cause is Cause.RANK_EXITED:
        return True
    return any(each.activity in (Activity.BLOCKED, Activity.WAITING) for each in assessments)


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
