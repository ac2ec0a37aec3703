"""Corrects the assessments of ranks whose state depends on whether other ranks wait."""

from collections.abc import Sequence

from hangwatch_coordinator.catalog import stall_causes
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark
from hangwatch_coordinator.diagnosis.ranks.limits import STILL_S
from hangwatch_coordinator.diagnosis.ranks.progress import trained_at
from hangwatch_coordinator.diagnosis.ranks.readings import has_left_program
from hangwatch_coordinator.diagnosis.ranks.training_thread import unseen_thread_called_at
from hangwatch_coordinator.model.assessment import Assessment, Detail
from hangwatch_coordinator.model.terms import Activity, Wait

_IN_SETUP = Detail.IN_SETUP  # Before Python 3.12, looking a member up is slow.


def reassess_by_peers(views: Sequence[Assessment]) -> dict[int, Assessment]:
    """Return, by rank number, the assessments that change once the other ranks are considered."""
    doubtful = [v for v in views if v.link or v.blocked_by or v.detail is _IN_SETUP]
    if not doubtful:
        return {}
    waiting = [view for view in views if view.activity is Activity.WAITING]
    # A rank that waits in an exit handler is done with training too, and may await a last save.
    one_waits_in_training = any(not has_left_program(view.rank) for view in waiting)
    one_sleeps_in_call = any(view.detail is None for view in waiting)
    found: dict[int, Assessment] = {}
    for view in doubtful:
        other = None
        if view.detail is _IN_SETUP:
            # Samples of ranks that all spin may agree by chance. One that sleeps proves the wait.
            if one_sleeps_in_call and has_mark(view.stack, Mark.POLLING_CALL):
                other = view._replace(detail=None)
        elif view.blocked_by and view.activity is Activity.BLOCKED and not waiting:
            other = _if_training_unseen(view)
        elif view.link and view.activity is Activity.WORKING and one_waits_in_training:
            other = _if_exiting(view)
        if other:
            found[view.rank.rank] = other
    return found


def _if_training_unseen(view: Assessment) -> Assessment | None:
    """Return a new assessment if another thread made calls while the main thread was blocked."""
    called_at = unseen_thread_called_at(view.rank, view.thread)
    if called_at <= view.since:
        return None
    if view.until - called_at < STILL_S:
        return view.instead(Activity.WORKING, called_at, view.until, link=view.link)
    return view._replace(since=called_at)


def _if_exiting(view: Assessment) -> Assessment | None:
    """Return the rank as blocked if its main thread is exiting, whatever its other threads do."""
    link, until = view.link, view.until
    if link is None or link.wait is not Wait.EXITING:
        return None
    left_at = link.thread.frozen_since
    if trained_at(view.rank) > left_at + STILL_S or until - left_at < STILL_S:
        return None
    return view.instead(Activity.BLOCKED, left_at, until, stall_causes.EXITING, link=link)
