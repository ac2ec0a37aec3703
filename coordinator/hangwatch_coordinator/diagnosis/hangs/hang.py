"""Decides whether a job's present pause is a deadlock, a stall or neither.

It takes the first of these that applies: a deadlock that the records show (`recorded_deadlock.py`),
a stall in which some ranks work (`stall.py`), ranks that all wait for one another
(`mutual_wait.py`), and a stall behind a blocked rank (`stall.py`).
"""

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
from hangwatch_coordinator.model.assessment import Assessment, Detail, Span
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.findings import Hang, Stall
from hangwatch_coordinator.model.records import Record
from hangwatch_coordinator.model.terms import Activity, Cause
from hangwatch_coordinator.model.thresholds import Threshold, Thresholds
from hangwatch_coordinator.model.waits import WaitGraph


class HangDiagnosis(NamedTuple):
    """The hang that a job's present pause may be, and the ranks whose records should be read."""

    hang: Hang | None = None
    """The deadlock or stall, even if it has not yet lasted long enough to be reported."""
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
) -> HangDiagnosis:
    """Return the hang that a job's pause may be, and the ranks whose records could tell more."""
    ranks, is_whole = _by_activity(assessments, graph), len(job.ranks) == job.world_size
    thresholds = allow_for_setup(job, ranks, thresholds)
    waiting, unknown = ranks[Activity.WAITING], ranks[Activity.UNKNOWN]
    still = [*waiting, *ranks[Activity.BLOCKED], *(a for a in unknown if not a.rank.silent)]
    if not still:
        busy = judge_all_busy(ranks, thresholds)
        wanted = wanted_records(
            ranks, busy, thresholds.stall_after_s, thresholds, is_whole_job=is_whole
        )
        return HangDiagnosis(busy, busy.since if busy else None, wanted)
    since, until = overlap_of(still, ranks[Activity.GONE])
    verdict: Hang
    if recorded := find_recorded_deadlock(job, graph, records, assessments, waiting, thresholds):
        verdict, needed_s = recorded, 0.0
    elif ranks[Activity.WORKING]:
        verdict = judge_partly_busy(job, graph, ranks, thresholds)
        needed_s = thresholds.stall_after_s
    elif _do_all_wait(job, graph, ranks):
        verdict = judge_mutual_wait(job, graph, records, ranks, Span(since, until), thresholds)
        needed_s = thresholds[verdict.threshold]
    else:
        verdict = judge_blocked(job, graph, ranks, thresholds, now)
        needed_s = thresholds.stall_after_s
    wanted = wanted_records(ranks, verdict, needed_s, thresholds, is_whole_job=is_whole)
    # Two things put off a verdict: a kernel that may only be long, and records that are to come.
    threshold, least_s = verdict.threshold, 0.0
    if _may_be_long_kernel(verdict, unknown):
        threshold, least_s = Threshold.BUSY, thresholds.busy_after_s
    elif wanted and waiting and not ranks[Activity.WORKING]:
        least_s = needed_s + AWAITING_RECORDS_S
    is_due = verdict.is_due and (not least_s or until - since >= least_s)
    hang = replace(verdict, threshold=threshold, is_due=is_due)
    return HangDiagnosis(hang, min([each.since for each in waiting or still]), wanted)


def are_records_wanted(job: Job, sample: Sequence[Assessment], thresholds: Thresholds) -> bool:
    """Return whether records should be read now, if all ranks of the job are like this sample."""
    ranks = _by_activity(sample, WaitGraph())
    thresholds = allow_for_setup(job, ranks, thresholds)
    return bool(
        wanted_records(ranks, None, thresholds.stall_after_s, thresholds, is_whole_job=True)
    )


def _by_activity(assessments: Sequence[Assessment], graph: WaitGraph) -> ByActivity:
    """Sort the ranks by activity. An idle rank that others wait for is listed with the blocked."""
    ranks: dict[Activity, list[Assessment]] = {activity: [] for activity in Activity}
    for each in assessments:
        ranks[each.activity].append(each)
    ranks[Activity.BLOCKED] += graph.awaited(ranks[Activity.IDLE])
    return ranks


def _may_be_long_kernel(hang: Hang, unknown: Sequence[Assessment]) -> bool:
    """Return whether an unexplained pause may be a long kernel on a GPU that gives no reading."""
    is_explained = hang.cause not in (Cause.UNKNOWN, Cause.COMMUNICATION)
    if is_explained or (isinstance(hang, Stall) and hang.blocked):
        return False
    return any(each.detail is Detail.MAY_RUN_LONG_KERNEL for each in unknown)


def _do_all_wait(job: Job, graph: WaitGraph, ranks: ByActivity) -> bool:
    """Return whether the ranks wait only for one another, and not for a blocked or unseen one."""
    if len(job.ranks) < job.world_size or job.has_duplicates:
        return False
    others = [*ranks[Activity.BLOCKED], *ranks[Activity.UNKNOWN]]
    has_cause = any(each.blocked_by and each.blocked_by.is_final for each in others)
    return not others or (graph.may_complete() and not has_cause and not graph.awaited(others))
