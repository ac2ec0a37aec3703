"""From the roots of the wait graph to a verdict on the job: deadlock, stall or neither."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.calls.collectives import records_of
from hangwatch_coordinator.diagnosis.hangs.mutual_wait import (
    find_recorded_deadlock,
    judge_mutual_wait,
)
from hangwatch_coordinator.diagnosis.hangs.stall import (
    ByActivity,
    judge_all_busy,
    judge_blocked,
    judge_partly_busy,
)
from hangwatch_coordinator.diagnosis.hangs.wait_graph import WaitGraph, build_wait_graph
from hangwatch_coordinator.diagnosis.ranks.idleness import as_awaited
from hangwatch_coordinator.model.assessment import Assessment, Detail
from hangwatch_coordinator.model.evidence import NEVER, Job, Rank
from hangwatch_coordinator.model.findings import Hang, MutualWait
from hangwatch_coordinator.model.terms import Activity
from hangwatch_coordinator.model.thresholds import Thresholds

_AWAITING_RECORDS_S = 5.0
"""How long a verdict from stacks is held back for the records that may overturn it."""
_RECORDS_AHEAD_S = 3.0
"""For a pause that may well be healthy, records are wanted only this long before it is due."""
_USUAL_PAUSES = 2.0


class Standstill(NamedTuple):
    """What there is to say about a job's present pause."""

    hang: Hang | None = None
    """Due or not."""
    stuck_since: float | None = None
    """When the longest of the present waits began."""
    wanted_records: Sequence[int] = ()


def find_hang(
    job: Job, assessments: Sequence[Assessment], limits: Thresholds, now: float
) -> Standstill:
    ranks: dict[Activity, list[Assessment]] = {activity: [] for activity in Activity}
    for assessment in assessments:
        ranks[assessment.activity].append(assessment)
    waiting, unknown = ranks[Activity.WAITING], ranks[Activity.UNKNOWN]
    still = waiting + ranks[Activity.BLOCKED] + [each for each in unknown if not each.rank.silent]
    if not still:
        busy = judge_all_busy(ranks, limits)
        return Standstill(busy, busy.since if busy else None)
    stuck_since = min(each.since for each in waiting or still)
    records = {} if job.has_duplicates else records_of(job)
    graph = build_wait_graph(assessments, records)
    if waiting:
        idle = as_awaited(graph.awaited(ranks[Activity.IDLE]))
        ranks[Activity.BLOCKED] += idle
        still += idle
    hang: Hang | None = find_recorded_deadlock(graph, records, assessments, limits)
    if ranks[Activity.WORKING]:
        return Standstill(hang or judge_partly_busy(graph, ranks, limits), stuck_since)
    since = max(each.since for each in still + ranks[Activity.GONE])
    lasted_s = min(each.until for each in still) - since
    if hang:
        needed_s = 0.0
    elif _do_all_wait(job, graph, ranks):
        hang = judge_mutual_wait(job, graph, records, ranks, since)
        hang = replace(hang, is_due=lasted_s >= (needed_s := limits[hang.threshold]))
    else:
        hang, needed_s = judge_blocked(job, graph, ranks, limits, now), limits.stall_after_s
    return _with_wanted_records(hang, still, lasted_s, needed_s)._replace(stuck_since=stuck_since)


def _do_all_wait(job: Job, graph: WaitGraph, ranks: ByActivity) -> bool:
    """Whether no wait can end at a rank that is blocked or out of sight."""
    if len(job.ranks) < job.world_size or job.has_duplicates:
        return False
    others = [*ranks[Activity.BLOCKED], *ranks[Activity.UNKNOWN]]
    has_cause = any(each.blocked_by and each.blocked_by.is_final for each in others)
    return not others or (graph.may_complete() and not has_cause and not graph.awaited(others))


def _with_wanted_records(
    hang: Hang, still: Sequence[Assessment], lasted_s: float, needed_s: float
) -> Standstill:
    """Reading a record holds a rank's GIL, so none is wanted of a job that may well be healthy."""
    lacking = _lacking_records(still)
    if not lacking or not hang.waiting:
        return Standstill(hang)
    # Setting up may take minutes, but then the ranks are at it together.
    is_suspect = isinstance(hang, MutualWait) and (
        len(hang.sides) > 1 or all(each.detail is not Detail.IN_SETUP for each in hang.waiting)
    )
    paused_s = max(lasted_s, _counts_stood_s(lacking))
    is_past_usual = paused_s >= _USUAL_PAUSES * _usual_pause_s(lacking)
    is_time = hang.is_due or (
        is_past_usual and (is_suspect or lasted_s >= needed_s - _RECORDS_AHEAD_S)
    )
    is_due = hang.is_due and lasted_s >= needed_s + _AWAITING_RECORDS_S
    wanted = [rank.rank for rank in lacking] if is_time else []
    return Standstill(replace(hang, is_due=is_due), wanted_records=wanted)


def _lacking_records(assessments: Sequence[Assessment]) -> list[Rank]:
    return [
        each.rank
        for each in assessments
        if each.rank.has_probe
        and not (each.rank.record or each.rank.record_error or each.thread.is_stopped)
    ]


def _counts_stood_s(ranks: Sequence[Rank]) -> float:
    """Return for how long the counts of all these ranks have stood still."""
    counts = [rank.call_counts for rank in ranks]
    return min(c.read_at - c.changed_at if c and c.changed_at > NEVER else 0.0 for c in counts)


def _usual_pause_s(ranks: Sequence[Rank]) -> float:
    return max((rank.call_counts.usual_pause_s for rank in ranks if rank.call_counts), default=0.0)
