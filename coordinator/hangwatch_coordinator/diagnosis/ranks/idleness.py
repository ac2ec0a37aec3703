"""Tells Ray's actors and a server's workers that have nothing to do from those that are stuck."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.catalog import stall_causes
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.diagnosis.ranks.assess import STILL_S
from hangwatch_coordinator.diagnosis.ranks.dependencies import engine_of
from hangwatch_coordinator.diagnosis.ranks.local_waits import follow, is_burning, wait_of
from hangwatch_coordinator.diagnosis.ranks.progress import called_at
from hangwatch_coordinator.model.assessment import Assessment, Role, WaitLink
from hangwatch_coordinator.model.evidence import NEVER, Process
from hangwatch_coordinator.model.terms import Activity, Cause, Wait
from hangwatch_coordinator.model.thresholds import Thresholds

_NO_EXCUSE = (Cause.STOPPED, Cause.GPU, Cause.NODE_LOST)
"""A rank that is held up like this could not take a task."""
_PASSES_ON = re.compile("broadcast|recv|point_to_point")


def assess_idleness(assessments: Sequence[Assessment], limits: Thresholds) -> None:
    """Overrules the assessments of the ranks that only wait for work."""
    living = [each for each in assessments if each.activity is not Activity.GONE]
    stacks = {each.rank.process.main_thread.stack for each in living}
    if not any(has_mark(stack, Mark.WORKER) for stack in stacks):
        return
    for each in living:
        if _is_between_tasks(each, limits):
            _overrule(each, Activity.WORKING if _has_just_worked(each) else Activity.IDLE)
    others = [each for each in living if each.activity is not Activity.IDLE]
    has_sender = len(others) < len(living) or len(living) == len(assessments)
    if not has_sender or not all(map(_awaits_requests_from_a_peer, others)):
        return
    for each in others:
        _overrule(each, Activity.IDLE)
    idle_since = max(each.since for each in living)
    for each in living:
        if (engine := engine_of(each.rank)) and not has_mark(engine.main_thread.stack, Mark.IDLE):
            _assess_by_engine(each, engine, idle_since)


def as_awaited(idle: Sequence[Assessment]) -> list[Assessment]:
    """An idle rank holds a job up only if others wait for it."""
    return [replace(a, activity=Activity.BLOCKED, blocked_by=stall_causes.NO_TASK) for a in idle]


def _is_between_tasks(each: Assessment, limits: Thresholds) -> bool:
    """A polling loop must be seen to turn, since a rank can also get stuck in it."""
    marks, thread = meaning_of(each.stack).marks, each.thread
    if each.cause in _NO_EXCUSE or thread.is_stopped or each.activity is Activity.UNKNOWN:
        return False
    if Mark.IDLE in marks:
        return True
    runs = thread.ran_at > each.rank.observed_at - STILL_S
    turned_at = max(thread.frozen_since, called_at(each.rank))
    turns = runs and thread.confirmed_at - turned_at < limits.stall_after_s
    return Mark.POLLS_FOR_WORK in marks and each.activity is Activity.WORKING and turns


def _has_just_worked(each: Assessment) -> bool:
    """Tasks may come and go between two dumps."""
    rank = each.rank
    moments = [gpu.active_at for gpu in rank.gpus]
    if not has_mark(each.stack, Mark.POLLS_FOR_WORK):
        moments += [called_at(rank), rank.process.busy_at]
    return max(moments, default=NEVER) > rank.observed_at - STILL_S


def _awaits_requests_from_a_peer(each: Assessment) -> bool:
    """SGLang's first rank receives them, and the rest wait for it to pass them on."""
    meaning = meaning_of(each.stack)
    is_in_call = wait_of(each.thread) is Wait.COLLECTIVE and not each.rank.silent
    receives = each.rank.rank > 0 and bool(_PASSES_ON.search(meaning.call))
    return is_in_call and receives and Mark.POLLS_FOR_WORK in meaning.marks


def _overrule(each: Assessment, activity: Activity) -> None:
    rank, thread = each.rank, each.thread
    busy_at = NEVER if is_burning(rank, thread) else thread.busy_at
    gpus_at = (gpu.active_at for gpu in rank.gpus)
    each.since = max(thread.frozen_since, busy_at, called_at(rank), *gpus_at)
    each.activity, each.until = activity, thread.confirmed_at
    each.blocked_by = each.detail = each.link = None


def _assess_by_engine(each: Assessment, engine: Process, idle_since: float) -> None:
    """All workers are idle and their engine is not, so it works, starts up or is stuck."""
    thread, each.activity = engine.main_thread, Activity.WORKING
    awaits_workers = has_mark(thread.stack, Mark.AWAITS_WORKERS)
    if not (awaits_workers or has_mark(thread.stack, Mark.WORKER)):
        return
    link = replace(follow(each.rank, engine, thread), role=Role.CHILD)
    # It may spin while it waits for the workers. Anywhere else, that is work.
    since = max(idle_since, thread.frozen_since, NEVER if awaits_workers else link.since)
    until = min(each.until, thread.confirmed_at)
    if until - since >= STILL_S:
        each.activity, each.blocked_by = Activity.BLOCKED, stall_causes.ENGINE
        each.since, each.until = since, until
        each.link = WaitLink(each.rank.process, each.thread, wait_of(each.thread), since, next=link)
