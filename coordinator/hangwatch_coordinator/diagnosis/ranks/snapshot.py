"""Assesses ranks that are known only from saved files, which have no times or GPU readings."""

from collections.abc import Sequence

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of, waits_natively
from hangwatch_coordinator.model.assessment import Assessment, Detail
from hangwatch_coordinator.model.evidence import Snapshot
from hangwatch_coordinator.model.terms import Activity, Wait

_WAITS_FOR_DEVICE = (Wait.DEVICE, Wait.NONE)
"""With no Python frame of a wait, only native frames can have shown one."""


def reassess_snapshot(views: Sequence[Assessment]) -> dict[int, Assessment]:
    """Return, by rank number, new assessments for the ranks that are known from saved files.

    A rank that runs on a line with no known wait either computes, or spins until NCCL is done. Only
    the places of the other ranks can tell which. It is unknown if nothing else shows that the job
    has stopped.
    """
    shown: dict[int, Assessment] = {}
    running: list[Assessment] = []
    in_calls: list[Assessment] = []
    for view in views:
        if view.rank.exit or (snapshot := view.rank.snapshot) is None:
            continue
        if (own := _by_own_files(view, snapshot)) is None:
            running.append(view)
        else:
            shown[view.rank.rank] = own
            in_calls += [view] if own.activity is Activity.WAITING else []
    # On a CPU backend a waiter sleeps inside its collective, so whoever runs is not waiting.
    on_cpu = any(map(_sleeps_in_collective, in_calls))
    none_is_blocked = all(each.activity is not Activity.BLOCKED for each in shown.values())
    activity, is_sure = Activity.WAITING, False
    if none_is_blocked and not in_calls and not any(map(_may_show_standstill, views)):
        activity, is_sure = Activity.UNKNOWN, True
    elif none_is_blocked and not on_cpu and any(has_mark(v.stack, Mark.PIPELINE) for v in views):
        # Stages are on different lines by design, so their places show no more than a GPU would.
        unsure = (view for view in in_calls if shown[view.rank.rank].detail is None)
        shown |= {
            view.rank.rank: _with_activity(view, activity, Detail.GPU_SPINS) for view in unsure
        }
    elif none_is_blocked and (on_cpu or len(running) < len(in_calls)):
        activity, is_sure = Activity.WORKING, True
    elif none_is_blocked:  # Two places are a pattern; many are a job at work.
        is_sure = len({view.stack.place if view.stack else "" for view in running + in_calls}) == 2
    detail = None if is_sure else Detail.GPU_SPINS
    return shown | {view.rank.rank: _with_activity(view, activity, detail) for view in running}


def is_on_plain_line(located: Assessment) -> bool:
    """Return whether neither a rank's Python frames nor its native frames show a wait."""
    is_unknown = located.stack is not None and meaning_of(located.stack).wait is Wait.NONE
    return is_unknown and not waits_natively(located.rank.native_stack)


def _by_own_files(view: Assessment, snapshot: Snapshot) -> Assessment | None:
    """Return what the rank's own files indicate, or None if it runs on a plain line."""
    is_plain = is_on_plain_line(view)
    awaits_device = view.stack is not None and meaning_of(view.stack).wait in _WAITS_FOR_DEVICE
    if not snapshot.has_stack_dump:
        return _with_activity(view, Activity.WAITING if snapshot.is_in_call else Activity.UNKNOWN)
    if snapshot.has_moved:
        return _with_activity(view, Activity.WORKING)
    # Under NCCL, a rank with an unfinished call may have gone on to block on something else.
    is_blocked = view.activity is Activity.BLOCKED and view.stack and not awaits_device
    if (snapshot.is_in_call and not is_blocked) or (awaits_device and not is_plain):
        return _with_activity(view, Activity.WAITING)
    return None if is_plain and snapshot.is_on_processor else view


def _may_show_standstill(view: Assessment) -> bool:
    """Return whether the rank has ended, or was found on the same line in several dumps."""
    snapshot = view.rank.snapshot
    has_stayed = snapshot is not None and snapshot.times_dumped > 1 and not snapshot.has_moved
    return has_stayed or view.rank.exit is not None


def _sleeps_in_collective(view: Assessment) -> bool:
    snapshot = view.rank.snapshot
    sleeps = snapshot is not None and not snapshot.is_on_processor
    return sleeps and meaning_of(view.stack).wait is Wait.COLLECTIVE


def _with_activity(
    view: Assessment, activity: Activity, detail: Detail | None = None
) -> Assessment:
    return view.instead(activity, view.since, view.until, detail=detail)
