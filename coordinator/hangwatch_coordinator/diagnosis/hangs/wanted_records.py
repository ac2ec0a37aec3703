"""Decides when to read each rank's record, which is Flight Recorder's list of its collectives.

Reading a record holds a rank's GIL, so none is wanted of a job that may well be healthy.
"""

from collections.abc import Iterable, Sequence

from hangwatch_coordinator.diagnosis.hangs.limits import RECORDS_AHEAD_S, USUAL_PAUSES
from hangwatch_coordinator.diagnosis.hangs.stall import ByActivity
from hangwatch_coordinator.model.assessment import Assessment, Detail
from hangwatch_coordinator.model.evidence import NEVER, Rank
from hangwatch_coordinator.model.findings import Hang, MutualWait
from hangwatch_coordinator.model.terms import Activity
from hangwatch_coordinator.model.thresholds import Thresholds


def wanted_records(
    ranks: ByActivity,
    hang: Hang | None,
    needed_s: float,
    thresholds: Thresholds,
    *,
    is_whole_job: bool,
) -> list[int]:
    """Return the numbers of the ranks whose records should be read now.

    `hang` is the finding so far, if there is one, and `needed_s` is how long the pause must last
    for it to be reported. `is_whole_job` says that `ranks` leave no rank of the job out, or stand
    for all.

    A rank whose counts have stopped on an unfinished call is taken to wait, as only its record can
    tell.
    """
    working, unknown = ranks[Activity.WORKING], ranks[Activity.UNKNOWN]
    if not all(each.unproven_wait for each in working):
        return []
    unproven = [each for each in (*working, *unknown) if each.unproven_wait]
    waiting = [*ranks[Activity.WAITING], *unproven]
    others = [*ranks[Activity.BLOCKED], *(each for each in unknown if not each.unproven_wait)]
    still = waiting + [each for each in others if not each.rank.silent]
    lacking = [each for each in still if each.rank.has_probe and _lacks_record(each)]
    if not lacking or not waiting:
        return []
    sides = len(hang.sides) if isinstance(hang, MutualWait) else 0
    if (unproven or hang is None) and not sides and not others and is_whole_job:
        sides = len({each.stack.place for each in waiting if each.stack})
    is_setup = any(each.detail is Detail.IN_SETUP for each in waiting)
    if unproven and sides > 1 and not is_setup:
        needed_s = min(needed_s, thresholds.confirm_after_s)
    spans = [each.unproven_wait or each for each in still]
    since = max(each.since for each in (*spans, *ranks[Activity.GONE]))
    lasted_s = min(each.until for each in spans) - since
    # Set-up may take minutes, so ranks that all set up at one place suggest no deadlock.
    may_be_deadlock = sides > 1 or (sides == 1 and not is_setup)
    is_near = may_be_deadlock or lasted_s >= needed_s - RECORDS_AHEAD_S
    is_due = lasted_s >= needed_s if unproven else hang is not None and hang.is_due
    is_time = is_due or (is_near and _is_unusual(lasted_s, lacking))
    return sorted(each.rank.rank for each in lacking) if is_time else []


def unusual_pause_s(ranks: Iterable[Rank]) -> float:
    """Return how long these ranks must pause before their records may be read early."""
    usual = (rank.call_counts.usual_pause_s for rank in ranks if rank.call_counts)
    return USUAL_PAUSES * max(usual, default=0.0)


def _lacks_record(assessment: Assessment) -> bool:
    """Return whether a rank with a probe has yet to send a record that it could send."""
    rank = assessment.rank
    return not (rank.record or rank.record_error or assessment.thread.is_stopped)


def _is_unusual(lasted_s: float, assessments: Sequence[Assessment]) -> bool:
    """Return whether the pause, or that of the ranks' counts, is well past their usual ones."""
    counts = [each.rank.call_counts for each in assessments]
    stood_s = min(c.read_at - c.changed_at if c and c.changed_at > NEVER else 0.0 for c in counts)
    return max(lasted_s, stood_s) >= unusual_pause_s(each.rank for each in assessments)
