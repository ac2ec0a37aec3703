"""Tells Ray's actors and a server's workers that have nothing to do from those that are stuck."""

import re
from collections.abc import Sequence

from hangwatch_coordinator.catalog import stall_causes
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.diagnosis.ranks.dependencies import engine_of
from hangwatch_coordinator.diagnosis.ranks.limits import STILL_S
from hangwatch_coordinator.diagnosis.ranks.local_waits import follow, is_burning, wait_of
from hangwatch_coordinator.diagnosis.ranks.progress import called_at
from hangwatch_coordinator.diagnosis.ranks.readings import is_fresh
from hangwatch_coordinator.diagnosis.ranks.training_thread import unseen_thread_called_at
from hangwatch_coordinator.model.assessment import Assessment, Detail, Role, WaitLink
from hangwatch_coordinator.model.evidence import NEVER, Process
from hangwatch_coordinator.model.terms import Activity, Wait
from hangwatch_coordinator.model.thresholds import Thresholds

_CANNOT_TAKE_TASKS = (stall_causes.STOPPED, stall_causes.GPU)
_RECEIVING_CALL = re.compile("broadcast|recv|point_to_point")


def reassess_workers(views: Sequence[Assessment], thresholds: Thresholds) -> dict[int, Assessment]:
    """Return, by rank number, new assessments for the ranks that wait for a task or a request.

    Such a rank is idle rather than blocked, unless it has just worked or its server's engine is
    stuck.
    """
    living = [view for view in views if not view.rank.exit]
    found = {
        view.rank.rank: _assess_since_last_task(
            view, Activity.WORKING if _has_just_worked(view) else Activity.IDLE
        )
        for view in living
        if _is_between_tasks(view, thresholds)
    }
    idle = {number for number, each in found.items() if each.activity is Activity.IDLE}
    others = [view for view in living if view.rank.rank not in idle]
    has_sender = bool(idle) or len(living) == len(views)
    if not has_sender or not all(map(_awaits_requests_from_a_peer, others)):
        return found
    found = {view.rank.rank: _assess_since_last_task(view, Activity.IDLE) for view in living}
    idle_since = max(each.since for each in found.values())
    for view in living:
        if (engine := engine_of(view.rank)) and (
            shown := _assess_by_engine(view, engine, idle_since)
        ):
            found[view.rank.rank] = shown
    return found


def _is_between_tasks(view: Assessment, thresholds: Thresholds) -> bool:
    """Return whether a rank waits for work.

    A loop that polls for work can hang too, so it must be seen to go round.
    """
    rank, thread = view.rank, view.thread
    # An old stack will do here, since the kernel shows that no task has run since.
    is_unknown = view.activity is Activity.UNKNOWN and view.detail is not Detail.OLD_STACK
    if is_unknown or view.blocked_by in _CANNOT_TAKE_TASKS or thread.is_stopped:
        return False
    if has_mark(view.stack, Mark.IDLE):
        return True
    just_now = rank.observed_at - STILL_S
    works = view.activity is Activity.WORKING or unseen_thread_called_at(rank, thread) > just_now
    turned_at = max(thread.frozen_since, called_at(rank))
    turns = thread.ran_at > just_now and thread.confirmed_at - turned_at < thresholds.stall_after_s
    return works and turns and has_mark(view.stack, Mark.POLLS_FOR_WORK)


def _has_just_worked(view: Assessment) -> bool:
    """Return whether a rank shows signs of a task that came and went between two dumps."""
    rank = view.rank
    moments = [gpu.active_at for gpu in rank.gpus]
    if not has_mark(view.stack, Mark.POLLS_FOR_WORK):
        moments += [called_at(rank), rank.process.busy_at]
    return max(moments, default=NEVER) > rank.observed_at - STILL_S


def _awaits_requests_from_a_peer(view: Assessment) -> bool:
    """Return whether a rank waits for rank 0 to pass a request on, as SGLang's ranks do."""
    is_in_call = wait_of(view.thread) is Wait.COLLECTIVE and not view.rank.silent
    receives = view.rank.rank > 0 and bool(_RECEIVING_CALL.search(meaning_of(view.stack).call))
    return is_in_call and receives and has_mark(view.stack, Mark.POLLS_FOR_WORK)


def _assess_since_last_task(view: Assessment, activity: Activity) -> Assessment:
    """Return an assessment with this activity, which began at the rank's last sign of a task."""
    rank, thread = view.rank, view.thread
    busy_at = NEVER if is_burning(rank, thread) else thread.busy_at
    gpus_at = (gpu.active_at for gpu in rank.gpus)
    since = max(thread.frozen_since, busy_at, called_at(rank), *gpus_at)
    cause = stall_causes.NO_TASK if activity is Activity.IDLE else None
    return view.instead(activity, since, thread.confirmed_at, cause)


def _assess_by_engine(view: Assessment, engine: Process, idle_since: float) -> Assessment | None:
    """Return an idle worker as working or blocked if its server's engine is, and else None.

    The engine may start up, work on a request or be stuck. If it has no fresh stack, only its use
    of the CPU shows work.
    """
    rank, thread = view.rank, engine.main_thread
    working = _assess_since_last_task(view, Activity.WORKING)
    if has_mark(thread.stack, Mark.IDLE):
        return None
    if thread.stack is None or not is_fresh(thread, rank.observed_at):
        return working if thread.busy_at > rank.observed_at - STILL_S else None
    awaits_workers = has_mark(thread.stack, Mark.AWAITS_WORKERS)
    if not (awaits_workers or has_mark(thread.stack, Mark.WORKER)):
        return working
    end = follow(rank, engine, thread, Role.CHILD)
    # It may spin while it waits for the workers. Anywhere else, that is work.
    since = max(idle_since, thread.frozen_since, NEVER if awaits_workers else end.since)
    until = min(working.until, thread.confirmed_at)
    if until - since < STILL_S:
        return working
    link = WaitLink(rank.process, view.thread, wait_of(view.thread), since, next=end)
    return view.instead(Activity.BLOCKED, since, until, stall_causes.ENGINE, link=link)
