"""What changes when the evidence is saved dumps: no times, no source lines, no GPU readings."""

from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of, waits_natively
from hangwatch_coordinator.catalog.stall_causes import stall_cause_of
from hangwatch_coordinator.diagnosis.ranks.stack_groups import group_by_stack
from hangwatch_coordinator.model.assessment import Assessment, Detail
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.findings import Finding, MutualWait, NoHangShown
from hangwatch_coordinator.model.saved import Sighting
from hangwatch_coordinator.model.terms import Activity, Cause, Confidence, Kind, Wait

NO_HANG_SHOWN = NoHangShown(
    kind=Kind.STALL, cause=Cause.UNKNOWN, confidence=Confidence.UNDECIDED, culprits=(), since=NEVER
)


def assess_by_snapshots(assessments: Sequence[Assessment]) -> None:
    """A rank that runs on a line that is no known wait computes, or spins until NCCL is done."""
    running, in_calls = [], []
    for each in assessments:
        snapshot = each.rank.snapshot
        if each.activity is Activity.GONE or snapshot is None:
            continue
        _undo_exiting(each)
        if isinstance(snapshot, Sighting) and not _is_told_by_stack(each, snapshot):
            _overrule(each, Activity.WAITING if snapshot.is_in_call else Activity.UNKNOWN)
            in_calls += [each] * snapshot.is_in_call
        elif snapshot.has_moved:
            _overrule(each, Activity.WORKING)
        elif is_on_plain_line(each):
            if snapshot.is_on_processor:
                _overrule(each, Activity.WAITING, Detail.GPU_SPINS)
                running.append(each)
        elif each.stack and meaning_of(each.stack).wait in (Wait.DEVICE, Wait.NONE):
            _overrule(each, Activity.WAITING)
            in_calls.append(each)
        elif each.activity is Activity.WAITING:
            in_calls.append(each)
    if any(each.activity is Activity.BLOCKED for each in assessments):
        return
    # On a CPU backend a waiter sleeps inside its collective, so whoever runs is not waiting.
    on_cpu = any(map(_sleeps_in_collective, in_calls))
    if not on_cpu and any(has_mark(each.stack, Mark.PIPELINE) for each in assessments):
        for each in in_calls:  # Stages are on different lines by design.
            each.detail = each.detail or Detail.GPU_SPINS
    elif on_cpu or len(running) < len(in_calls):
        for each in running:
            _overrule(each, Activity.WORKING)
    elif len(group_by_stack(running + in_calls)) == 2:
        for each in running:  # Two places are a pattern; many are a job at work.
            each.detail = None


def limit_to_snapshot(fault: Finding | None, assessments: Sequence[Assessment]) -> Finding:
    """There is always an answer, it is due at once, and stacks alone never make it certain."""
    waiting = [each for each in assessments if each.activity is Activity.WAITING]
    blocked = [each for each in assessments if each.activity is Activity.BLOCKED]
    # Ranks that all run on plain lines are a job at work, unless a second dump finds them there.
    shows_a_wait = any(
        not is_on_plain_line(each)
        or (isinstance(each.rank.snapshot, Sighting) and each.rank.snapshot.is_in_call)
        or (each.rank.snapshot and each.rank.snapshot.times_dumped > 1)
        for each in waiting
    )
    if fault is None or not (
        shows_a_wait or blocked or fault.cause is Cause.RANK_EXITED or fault.kind is Kind.DEATH
    ):
        return NO_HANG_SHOWN
    is_recorded = isinstance(fault, MutualWait) and all(map(_has_own_record, assessments))
    confidence = fault.confidence
    if confidence is Confidence.CERTAIN and not is_recorded:
        confidence = Confidence.LIKELY
    if fault.cause is Cause.UNKNOWN and len(blocked) > len(waiting):
        confidence = Confidence.UNDECIDED  # With no source, `work.wait()` and a lock look alike.
    return replace(fault, confidence=confidence, is_due=True)


def is_on_plain_line(assessment: Assessment) -> bool:
    """Neither its frames nor its native frames show a wait."""
    stack = assessment.stack
    is_unknown = stack is not None and meaning_of(stack).wait is Wait.NONE
    return is_unknown and not waits_natively(assessment.rank.native_stack)


def _is_told_by_stack(assessment: Assessment, sighting: Sighting) -> bool:
    """Under NCCL, a rank with an unfinished call may have gone on to block on something else."""
    is_blocked = assessment.activity is Activity.BLOCKED and not is_on_plain_line(assessment)
    is_blocked = is_blocked and meaning_of(assessment.stack).wait not in (Wait.DEVICE, Wait.NONE)
    return sighting.has_stack_dump and (is_blocked or sighting.has_moved or not sighting.is_in_call)


def _has_own_record(assessment: Assessment) -> bool:
    """Return whether it has Flight Recorder's record, and not the few numbers that a log gives."""
    record = assessment.rank.record
    return record is not None and all(group.backend for group in record.groups)


def _undo_exiting(assessment: Assessment) -> None:
    """A stack with no module beneath it may just have lost its last line in a paste."""
    link = assessment.link
    if assessment.cause is Cause.EXITING and link and link.wait is not Wait.EXITING:
        assessment.blocked_by = stall_cause_of(link.thread, link.wait)


def _sleeps_in_collective(assessment: Assessment) -> bool:
    snapshot = assessment.rank.snapshot
    sleeps = snapshot is not None and not snapshot.is_on_processor
    return sleeps and meaning_of(assessment.stack).wait is Wait.COLLECTIVE


def _overrule(assessment: Assessment, activity: Activity, detail: Detail | None = None) -> None:
    assessment.activity, assessment.detail = activity, detail
    assessment.blocked_by = assessment.link = None
