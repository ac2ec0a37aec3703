"""Which thread of each rank does the training. It is the main one, unless all of those idle."""

from collections.abc import Sequence

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.diagnosis.ranks.progress import trained_at
from hangwatch_coordinator.model.evidence import NEVER, Rank, Thread
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Wait

_TRAINING_WAITS = (*WAITS_ON_PEERS, Wait.DATALOADER, Wait.DEVICE, Wait.BARRIER)
_LEFT_BEHIND_S = 5.0
"""A main thread that stood still this long while its rank made collectives did not make them."""


def choose_threads(ranks: Sequence[Rank]) -> dict[int, Thread]:
    """By rank number, for those ranks in which it may be another than the main thread."""
    threaded = [rank for rank in ranks if len(rank.process.threads) > 1]
    tasks = {rank.rank: task for rank in threaded if (task := _task_thread(rank))}
    if not threaded or any(_is_training(rank.process.main_thread) for rank in ranks):
        return tasks
    # One thread that waits for its peers shows which function the training threads run.
    entries = (
        _entry_of(thread)
        for rank in threaded
        for thread in rank.process.threads[1:]
        if meaning_of(thread.stack).wait in (Wait.COLLECTIVE, Wait.BACKWARD)
    )
    entry = next(filter(None, entries), "")
    chosen = {rank.rank: _choose(rank, entry) for rank in threaded}
    return {number: thread for number, thread in chosen.items() if thread} | tasks


def unseen_thread_called_at(rank: Rank, thread: Thread) -> float:
    """When a rank last made a call, if the thread that it is judged by idles and did not make it.

    While the counts move, an agent sends only the main thread, so there is no other to choose.
    """
    is_idle = thread is rank.process.main_thread and not _is_training(thread)
    return rank.call_counts.changed_at if rank.call_counts and is_idle else NEVER


def _task_thread(rank: Rank) -> Thread | None:
    """Ray runs a task on any thread. Its own, such as a poll of the status, have no user's code."""
    main = rank.process.main_thread
    if not has_mark(main.stack, Mark.WORKER):
        return None
    tasks = (thread for thread in rank.process.threads if has_mark(thread.stack, Mark.TASK))
    return max(
        tasks,
        key=lambda t: (_is_training(t), user_frame_of(t.stack) is not None, t.busy_at),
        default=None,
    )


def _choose(rank: Rank, entry: str) -> Thread | None:
    main = rank.process.main_thread
    candidates = [thread for thread in rank.process.threads[1:] if _entry_of(thread)]
    if main.is_stopped or max(main.busy_at, main.io_at) > rank.observed_at - _LEFT_BEHIND_S:
        return None
    if entry:
        candidates = [thread for thread in candidates if _entry_of(thread) == entry]
    elif has_mark(main.stack, Mark.WORKER):  # Its tasks made the collectives, between two dumps.
        candidates = [thread for thread in candidates if _is_training(thread)]
    elif trained_at(rank) < main.frozen_since + _LEFT_BEHIND_S:
        return None
    return max(candidates, key=lambda t: (_is_training(t), t.busy_at, t.ran_at), default=None)


def _is_training(thread: Thread) -> bool:
    return meaning_of(thread.stack).wait in _TRAINING_WAITS


def _entry_of(thread: Thread) -> str:
    """The outermost function of the user's that it runs. Empty if it runs none."""
    frames = thread.stack.frames if thread.stack else ()
    return next((frame.function for frame in reversed(frames) if not frame.location.package), "")
