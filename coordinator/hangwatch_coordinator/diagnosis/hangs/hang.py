"""Judges a job's present pause by where its waits end: a deadlock, a stall or neither."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.hangs.limits import AWAITING_RECORDS_S
from hangwatch_coordinator.diagnosis.hangs.mutual_wait import judge_mutual_wait
from hangwatch_coordinator.diagnosis.hangs.recorded_deadlock import find_recorded_deadlock
from hangwatch_coordinator.diagnosis.hangs.setup_time import allow_for_setup
from hangwatch_coordinator.diagnosis.hangs.stall import (
    ByActivity,
    judge_all_busy,
    judge_blocked,
    judge_partly_busy,
    overlap_of,
)
from hangwatch_coordinator.diagnosis.hangs.wanted_records import wanted_records
from hangwatch_coordinator.model.assessment import Assessment, Detail
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.findings import Hang, HeldUp
from hangwatch_coordinator.model.records import Record
from hangwatch_coordinator.model.terms import Activity, Cause
from hangwatch_coordinator.model.thresholds import Threshold, Thresholds
from hangwatch_coordinator.model.waits import WaitGraph


class Standstill(NamedTuple):
    """What there is to say about a job's present pause."""

    hang: Hang | None = None
    """The verdict, whether it is due or not."""
    stuck_since: float | None = None
    """When the longest of the present waits began."""
    wanted_records: Sequence[int] = ()


def find_hang(
    job: Job,
    assessments: Sequence[Assessment],
    graph: WaitGraph,
    records: Mapping[int, Record],
    thresholds: Thresholds,
    now: float,
) -> Standstill:
    """Return the verdict on a job's pause, and the ranks whose records would sharpen it."""
    ranks = _by_activity(assessments, graph)
    thresholds = allow_for_setup(job, ranks, thresholds)
    waiting, unknown = ranks[Activity.WAITING], ranks[Activity.UNKNOWN]
    still = [*waiting, *ranks[Activity.BLOCKED], *(a for a in unknown if not a.rank.silent)]
    if not still:
        busy = judge_all_busy(ranks, thresholds)
        wanted = wanted_records(job, ranks, busy, thresholds.stall_after_s, thresholds)
        return Standstill(busy, busy.since if busy else None, wanted)
    since, until = overlap_of(still, ranks[Activity.GONE])
    hang: Hang | None = find_recorded_deadlock(graph, records, assessments, waiting, thresholds)
    needed_s = 0.0 if hang else thresholds.stall_after_s
    if ranks[Activity.WORKING]:
        hang = hang or judge_partly_busy(graph, ranks, thresholds)
    elif hang is None and _do_all_wait(job, graph, ranks):
        hang = judge_mutual_wait(job, graph, records, ranks, since)
        needed_s = thresholds[hang.threshold]
        hang = replace(hang, is_due=until - since >= needed_s)
    elif hang is None:
        hang = judge_blocked(job, graph, ranks, thresholds, now)
    hang = _allow_for_long_kernel(hang, unknown, thresholds)
    wanted = wanted_records(job, ranks, hang, needed_s, thresholds)
    if hang.is_due and wanted and waiting and not ranks[Activity.WORKING]:
        hang = replace(hang, is_due=until - since >= needed_s + AWAITING_RECORDS_S)
    return Standstill(hang, min([each.since for each in waiting or still]), wanted)


def _by_activity(assessments: Sequence[Assessment], graph: WaitGraph) -> ByActivity:
    """Sort the ranks by activity. An idle rank that others wait for is listed with the blocked."""
    ranks: dict[Activity, list[Assessment]] = {activity: [] for activity in Activity}
    for each in assessments:
        ranks[each.activity].append(each)
    ranks[Activity.BLOCKED] += graph.awaited(ranks[Activity.IDLE])
    return ranks


def _allow_for_long_kernel(
    hang: Hang, unknown: Sequence[Assessment], thresholds: Thresholds
) -> Hang:
    """Give an unexplained pause as long as work gets, if it may be a kernel on an unread GPU."""
    unread = [each for each in unknown if each.detail is Detail.MAY_RUN_LONG_KERNEL]
    is_explained = hang.cause not in (Cause.UNKNOWN, Cause.COMMUNICATION)
    if not unread or is_explained or (isinstance(hang, HeldUp) and hang.blocked):
        return hang
    lasted_s = min(each.until for each in unread) - hang.since
    return replace(hang, threshold=Threshold.BUSY, is_due=lasted_s >= thresholds.busy_after_s)


def _do_all_wait(job: Job, graph: WaitGraph, ranks: ByActivity) -> bool:
    """Return whether no wait can end at a rank that is blocked or out of sight."""
    if len(job.ranks) < job.world_size or job.has_duplicates:
        return False
    others = [*ranks[Activity.BLOCKED], *ranks[Activity.UNKNOWN]]
    has_cause = any(each.blocked_by and each.blocked_by.is_final for each in others)
    return not others or (graph.may_complete() and not has_cause and not graph.awaited(others))
