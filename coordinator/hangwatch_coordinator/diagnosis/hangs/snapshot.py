"""Limits a verdict to what one snapshot of saved files can show."""

from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.diagnosis.ranks.snapshot import is_on_plain_line
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.findings import Finding, MutualWait, NoHangShown
from hangwatch_coordinator.model.terms import Activity, Cause, Confidence, Kind

NO_HANG_SHOWN = NoHangShown(
    kind=Kind.STALL, cause=Cause.UNKNOWN, confidence=Confidence.UNDECIDED, culprits=(), since=NEVER
)


def limit_to_snapshot(fault: Finding | None, assessments: Sequence[Assessment]) -> Finding:
    """Return the verdict on a snapshot. It is due at once, and never certain from stacks alone."""
    waiting = [each for each in assessments if each.activity is Activity.WAITING]
    blocked = [each for each in assessments if each.activity is Activity.BLOCKED]
    # Ranks that all run on plain lines are a job at work, unless a second dump finds them there.
    shows_a_wait = any(
        not is_on_plain_line(each)
        or (each.rank.snapshot and each.rank.snapshot.is_in_call)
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


def _has_own_record(assessment: Assessment) -> bool:
    """Return whether it has Flight Recorder's record, and not the few numbers that a log gives."""
    record = assessment.rank.record
    return record is not None and all(group.backend for group in record.groups)
