"""The verdict on a job whose waits end at a rank that is blocked, busy or out of sight."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hangwatch_coordinator.catalog import stall_causes
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark
from hangwatch_coordinator.catalog.stall_causes import STALL_CAUSES
from hangwatch_coordinator.diagnosis.hangs.wait_graph import WaitGraph
from hangwatch_coordinator.diagnosis.ranks.culprits import culprit_of
from hangwatch_coordinator.diagnosis.ranks.progress import span_without_progress
from hangwatch_coordinator.model.advice import StallCause
from hangwatch_coordinator.model.assessment import Assessment, Detail
from hangwatch_coordinator.model.evidence import NEVER, Job
from hangwatch_coordinator.model.findings import HeldUp
from hangwatch_coordinator.model.terms import Activity, Cause, Confidence, Kind
from hangwatch_coordinator.model.thresholds import Threshold, Thresholds

ByActivity = Mapping[Activity, Sequence[Assessment]]

_GATHERING_S = 10.0
"""After a coordinator starts, the agents of a job need a moment to reach it."""
_UNREAD_ASLEEP_S = 4.0


def judge_blocked(
    job: Job, graph: WaitGraph, ranks: ByActivity, limits: Thresholds, now: float
) -> HeldUp:
    """For when no rank works. A blocked rank outranks any number of odd waiters."""
    unread = [each for each in ranks[Activity.UNKNOWN] if not each.rank.silent]
    silent = [each for each in ranks[Activity.UNKNOWN] if each.rank.silent]
    still = [*ranks[Activity.WAITING], *ranks[Activity.BLOCKED], *unread]
    since = max(each.since for each in (*still, *ranks[Activity.GONE]))
    lasted_s = min(each.until for each in still) - since
    is_complete = len(job.ranks) == job.world_size and not job.has_duplicates
    candidates = [*ranks[Activity.BLOCKED], *silent]
    awaited = graph.awaited(candidates)
    # A rank that polls may be waiting for one that no collective needs yet.
    is_root = any(each.blocked_by and not each.blocked_by.may_await_a_rank for each in awaited)
    suspects = _prime_suspects(awaited if is_root else candidates)
    if suspects and (cause := suspects[0].blocked_by):
        is_needed = not graph.nodes or len(graph.awaited(suspects)) == len(suspects)
        # Many ranks that poll are more likely to be waiting for the few, or for one that is unseen.
        waiters = len(ranks[Activity.WAITING])
        may_wait = cause.may_await_a_rank and (not is_complete or 0 < waiters < len(suspects))
        is_sure = is_needed and not (cause.is_vague or unread or may_wait)
        confidence = Confidence.CERTAIN if is_sure else Confidence.LIKELY
    else:
        cause, suspects = stall_causes.UNKNOWN, _odd_ones_out(unread)
        confidence = Confidence.LIKELY if len(suspects) == 1 else Confidence.UNDECIDED
    grace_s = min(_GATHERING_S, limits.stall_after_s)
    # With no stack at all, ranks that keep waking may be a healthy job that does very little.
    is_proven = any(
        each.detail is not Detail.UNREADABLE
        or each.until - each.thread.ran_at >= min(lasted_s, _UNREAD_ASLEEP_S)
        for each in still
    )
    is_due = (
        lasted_s >= limits.stall_after_s
        and is_proven
        and (is_complete or now - job.known_since >= grace_s)
        and all(now - each.since >= grace_s for each in silent)
    )
    return replace(_finding(suspects, ranks, cause, since), confidence=confidence, is_due=is_due)


def judge_partly_busy(graph: WaitGraph, ranks: ByActivity, limits: Thresholds) -> HeldUp:
    """For when some ranks work and others do not. The blocked ones may be waiting for that work,
    unless nothing that a rank can do would free them.
    """
    waiting, blocked, working = (
        ranks[each] for each in (Activity.WAITING, Activity.BLOCKED, Activity.WORKING)
    )
    still = [*blocked, *(each for each in ranks[Activity.UNKNOWN] if not each.rank.silent)]
    longest = min(waiting or still, key=lambda each: each.since)
    since, until, threshold = longest.since, longest.until, Threshold.BUSY
    awaited = graph.awaited(blocked) if waiting else blocked
    stuck = [each for each in awaited if each.blocked_by and not each.blocked_by.may_await_a_rank]
    if hopeless := [each for each in stuck if each.blocked_by and each.blocked_by.is_final]:
        suspects = _prime_suspects(hopeless)
        if waiting or suspects[0].cause is Cause.GPU:
            since, threshold = max(since, *(each.since for each in suspects)), Threshold.STALL
    elif stuck and not (waiting and graph.awaited(working)):
        suspects = _prime_suspects(stuck)
    else:
        suspects = graph.awaited(working) or list(working)
    finding = _finding(suspects, ranks, suspects[0].blocked_by or stall_causes.BUSY, since)
    return replace(finding, threshold=threshold, is_due=until - since >= limits[threshold])


def judge_all_busy(ranks: ByActivity, limits: Thresholds) -> HeldUp | None:
    """For when every rank works. Only a count that we have seen rise can stand still."""
    since, until = NEVER, -NEVER
    for each in ranks[Activity.WORKING]:
        if (span := span_without_progress(each)) is None:
            return None
        since, until = max(since, span[0]), min(until, span[1])
        if has_mark(each.rank.process.main_thread.stack, Mark.WORKER):
            since = max(since, each.thread.frozen_since)  # Tasks need not make calls, or steps.
        if until - since < min(limits.stall_after_s, limits.busy_after_s):
            return None
    if not ranks[Activity.WORKING]:
        return None
    finding = _finding(ranks[Activity.WORKING], ranks, stall_causes.BUSY, since)
    return replace(finding, threshold=Threshold.BUSY, is_due=until - since >= limits.busy_after_s)


def _finding(
    suspects: Sequence[Assessment], ranks: ByActivity, cause: StallCause, since: float
) -> HeldUp:
    return HeldUp(
        kind=Kind.STALL,
        cause=cause.cause,
        confidence=Confidence.LIKELY,
        culprits=tuple(map(culprit_of, suspects)),
        since=since,
        threshold=Threshold.STALL,
        suspects=suspects,
        stall_cause=cause,
        waiting=ranks[Activity.WAITING],
        blocked=ranks[Activity.BLOCKED],
        gone=ranks[Activity.GONE],
        unknown=ranks[Activity.UNKNOWN],
    )


def _prime_suspects(candidates: Sequence[Assessment]) -> list[Assessment]:
    present = {id(each.blocked_by) for each in candidates}
    first = next((entry for entry in STALL_CAUSES if id(entry) in present), None)
    return [each for each in candidates if each.blocked_by is first]


def _odd_ones_out(unread: Sequence[Assessment]) -> list[Assessment]:
    """With no stacks: a rank whose GPU is idle among spinning ones, or that sleeps elsewhere."""
    alike: dict[tuple[Detail | None, str], list[Assessment]] = defaultdict(list)
    for each in unread:
        alike[each.detail, each.thread.wait_channel].append(each)
    groups = sorted(alike.values(), key=len, reverse=True)
    has_majority = len(groups) > 1 and len(groups[0]) > len(groups[1])
    return [member for group in groups[has_majority:] for member in group]
