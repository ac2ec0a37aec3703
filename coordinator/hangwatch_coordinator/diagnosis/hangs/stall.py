"""Gives the verdict on a job that is held up by a rank that is blocked, busy or not seen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter

from hangwatch_coordinator.catalog import stall_causes
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark
from hangwatch_coordinator.catalog.stall_causes import STALL_CAUSES
from hangwatch_coordinator.diagnosis.hangs.limits import ARRIVAL_SHARE, GATHERING_S, UNSEEN_ASLEEP_S
from hangwatch_coordinator.diagnosis.ranks.culprits import culprit_of
from hangwatch_coordinator.diagnosis.ranks.progress import advanced_at, span_without_progress
from hangwatch_coordinator.model.advice import StallCause
from hangwatch_coordinator.model.assessment import Assessment, Detail, Span
from hangwatch_coordinator.model.evidence import NEVER, Job
from hangwatch_coordinator.model.findings import Stall
from hangwatch_coordinator.model.terms import Activity, Cause, Confidence, Kind
from hangwatch_coordinator.model.thresholds import Threshold, Thresholds
from hangwatch_coordinator.model.waits import WaitGraph

ByActivity = Mapping[Activity, Sequence[Assessment]]

_SINCE, _UNTIL = attrgetter("since"), attrgetter("until")
_WITHOUT_STACK = (Detail.UNREADABLE, Detail.OLD_STACK)


def overlap_of(still: Sequence[Assessment], gone: Sequence[Assessment]) -> Span:
    """Return the time in which all of these ranks were seen to stand still together.

    It ends at the oldest of their readings, so old readings cannot make a job look hung.
    """
    since = max(map(_SINCE, chain(still, gone)))
    return Span(since, min(map(_UNTIL, still)))


def judge_blocked(
    job: Job, graph: WaitGraph, ranks: ByActivity, thresholds: Thresholds, now: float
) -> Stall:
    """Return the stall of a job in which no rank works. Blocked ranks are blamed, not waiters."""
    unread = [each for each in ranks[Activity.UNKNOWN] if not each.rank.silent]
    silent = [each for each in ranks[Activity.UNKNOWN] if each.rank.silent]
    still = [*ranks[Activity.WAITING], *ranks[Activity.BLOCKED], *unread]
    since, until = overlap_of(still, ranks[Activity.GONE])
    is_complete = len(job.ranks) == job.world_size and not job.has_duplicates
    candidates = [*ranks[Activity.BLOCKED], *silent]
    awaited = graph.awaited(candidates)
    # A rank that polls may be waiting for one that no collective needs yet.
    is_root = any(each.blocked_by and not each.blocked_by.may_await_a_rank for each in awaited)
    suspects = _with_foremost_cause(awaited if is_root else candidates)
    if suspects and (cause := suspects[0].blocked_by):
        is_needed = not graph.nodes or len(graph.awaited(suspects)) == len(suspects)
        # Many ranks that poll are more likely to be waiting for the few, or for one that is unseen.
        waiters = len(ranks[Activity.WAITING])
        may_wait = cause.may_await_a_rank and (not is_complete or 0 < waiters < len(suspects))
        is_sure = is_needed and not (cause.is_vague or unread or may_wait or job.is_snapshot)
        confidence = Confidence.CERTAIN if is_sure else _unproven_confidence(job, ranks, cause)
    else:
        cause, suspects = stall_causes.UNKNOWN, _odd_ones_out(unread)
        is_alone = len(suspects) == 1
        confidence = _unproven_confidence(job, ranks, cause) if is_alone else Confidence.UNDECIDED
    grace_s = min(GATHERING_S, thresholds.stall_after_s)
    # With no stack at all, ranks that keep waking may be a healthy job that does very little.
    is_proven = any(
        each.detail not in _WITHOUT_STACK
        or each.until - each.thread.ran_at >= min(until - since, UNSEEN_ASLEEP_S)
        for each in still
    )
    is_due = (
        until - since >= thresholds.stall_after_s
        and is_proven
        and (is_complete or now - job.known_since >= grace_s)
        and all(now - each.since >= grace_s for each in silent)
    )
    return replace(_stall_finding(suspects, ranks, cause, confidence, since), is_due=is_due)


def judge_partly_busy(
    job: Job, graph: WaitGraph, ranks: ByActivity, thresholds: Thresholds
) -> Stall:
    """Return the stall of a job in which some ranks work and others do not.

    The blocked ones may be waiting for that work, unless nothing that a rank does can free them.
    Work that is seen to advance is no stall, however long the others wait for it.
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
        suspects = _with_foremost_cause(hopeless)
        if waiting or suspects[0].cause is Cause.GPU:
            since, threshold = max(since, *(each.since for each in suspects)), Threshold.STALL
    elif stuck and not (waiting and graph.awaited(working)):
        suspects = _with_foremost_cause(stuck)
    else:
        suspects = graph.awaited(working) or list(working)
    cause = suspects[0].blocked_by or stall_causes.BUSY
    moved_at = max(advanced_at(each.rank.process, each.step) for each in suspects)
    has_advanced = cause is stall_causes.BUSY and (
        moved_at - since > ARRIVAL_SHARE * thresholds[threshold]
    )
    is_due = until - (moved_at if has_advanced else since) >= thresholds[threshold]
    finding = _stall_finding(suspects, ranks, cause, _unproven_confidence(job, ranks, cause), since)
    return replace(finding, threshold=threshold, is_due=is_due, has_advanced=has_advanced)


def judge_all_busy(ranks: ByActivity, thresholds: Thresholds) -> Stall | None:
    """Return the stall of a job whose ranks all work, though its steps or calls have stopped."""
    since, until = NEVER, -NEVER
    for each in ranks[Activity.WORKING]:
        if (span := span_without_progress(each)) is None:
            return None
        since, until = max(since, span[0]), min(until, span[1])
        if has_mark(each.rank.process.main_thread.stack, Mark.WORKER):
            since = max(since, each.thread.frozen_since)  # Tasks need not make calls, or steps.
        if until - since < min(thresholds.stall_after_s, thresholds.busy_after_s):
            return None
    if not ranks[Activity.WORKING]:
        return None
    finding = _stall_finding(
        ranks[Activity.WORKING], ranks, stall_causes.BUSY, Confidence.LIKELY, since
    )
    return replace(
        finding, threshold=Threshold.BUSY, is_due=until - since >= thresholds.busy_after_s
    )


def _unproven_confidence(job: Job, ranks: ByActivity, cause: StallCause) -> Confidence:
    """Return how sure a stall is whose suspects stand out, though nothing proves them at fault.

    Saved dumps have no source, so there `work.wait()` and a lock look alike. If most ranks are
    blocked in an unknown way, they may be the ones that wait.
    """
    may_wait = cause.cause is Cause.UNKNOWN and job.is_snapshot
    are_many = len(ranks[Activity.BLOCKED]) > len(ranks[Activity.WAITING])
    return Confidence.UNDECIDED if may_wait and are_many else Confidence.LIKELY


def _stall_finding(
    suspects: Sequence[Assessment],
    ranks: ByActivity,
    cause: StallCause,
    confidence: Confidence,
    since: float,
) -> Stall:
    return Stall(
        kind=Kind.STALL,
        cause=cause.cause,
        confidence=confidence,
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


def _with_foremost_cause(candidates: Sequence[Assessment]) -> list[Assessment]:
    """Return the ranks whose cause of a stall comes first in the table of causes."""
    present = {id(each.blocked_by) for each in candidates}
    first = next((entry for entry in STALL_CAUSES if id(entry) in present), None)
    return [each for each in candidates if each.blocked_by is first]


def _odd_ones_out(unread: Sequence[Assessment]) -> list[Assessment]:
    """Return the ranks without stacks whose GPU or kernel wait differs from the majority's."""
    alike: dict[tuple[Detail | None, str], list[Assessment]] = defaultdict(list)
    for each in unread:
        alike[each.detail, each.thread.wait_channel].append(each)
    groups = sorted(alike.values(), key=len, reverse=True)
    has_majority = len(groups) > 1 and len(groups[0]) > len(groups[1])
    return [member for group in groups[has_majority:] for member in group]
