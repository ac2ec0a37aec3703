"""Turns a rank's present threads into the signs by which the shared picker finds who trains."""

from collections.abc import Sequence, Set
from functools import lru_cache, partial

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.diagnosis.ranks.limits import LEFT_BEHIND_S
from hangwatch_coordinator.diagnosis.ranks.progress import trained_at
from hangwatch_coordinator.model.evidence import NEVER, Rank, Thread
from hangwatch_coordinator.model.stacks import Stack, user_frame_of
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Wait
from hangwatch_proto.training_thread import ThreadSigns, pick_training_thread

_TRAINING_WAITS = (*WAITS_ON_PEERS, Wait.DATALOADER, Wait.DEVICE, Wait.BARRIER)


def training_threads(ranks: Sequence[Rank], main_stacks: Set[Stack | None]) -> list[Thread]:
    """Return the thread that trains, for each rank.

    Ranks run one program, so what one rank shows counts for all: that its main thread trains, or
    else the function that its training thread runs.
    """
    mains = [rank.process.threads[0] for rank in ranks]
    mains_train = any(meaning_of(stack).wait in _TRAINING_WAITS for stack in main_stacks)
    if mains_train and not any(has_mark(stack, Mark.WORKER) for stack in main_stacks):
        return mains  # No other thread could have a stronger sign.
    entry = "" if mains_train else _training_entry(ranks)
    return [
        pick_training_thread(
            rank.process.threads,
            partial(_signs, rank, mains_train, entry),
            partial(_is_autograds, rank),
        )
        if len(rank.process.threads) > 1
        else main
        for rank, main in zip(ranks, mains, strict=True)
    ]


def autograd_thread_of(rank: Rank) -> Thread | None:
    """Return the thread on which autograd runs a Python hook for a rank that is in `backward()`."""
    for thread in rank.process.threads[1:]:
        if _is_native_callback(thread.stack):
            return thread
    return None


def unseen_thread_called_at(rank: Rank, thread: Thread) -> float:
    """Return when a rank last made a call, if its picked thread idles and so did not make it.

    While the counts move, an agent may send only the main thread, so there is no other to pick.
    """
    is_idle = thread is rank.process.main_thread and not _is_training(thread)
    return rank.call_counts.changed_at if rank.call_counts and is_idle else NEVER


def _training_entry(ranks: Sequence[Rank]) -> str:
    """Return the function of a thread that waits for its peers, or an empty string."""
    entries = (
        _entry_of(thread)
        for rank in ranks
        for thread in rank.process.threads[1:]
        if meaning_of(thread.stack).wait in (Wait.COLLECTIVE, Wait.BACKWARD)
        and not _is_autograds(rank, thread)
    )
    return next(filter(None, entries), "")


def _signs(rank: Rank, mains_train: bool, entry: str, thread: Thread) -> ThreadSigns:
    main, own_entry = rank.process.main_thread, _entry_of(thread)
    is_worker = has_mark(main.stack, Mark.WORKER)
    if is_worker and has_mark(thread.stack, Mark.TASK):
        # Ray's own tasks, such as a poll of the status, have none of the user's code.
        is_users = user_frame_of(thread.stack) is not None
        return ThreadSigns(True, _is_training(thread), is_users, weight=(thread.busy_at,))
    if thread is main:
        # One stack cannot show that a main thread which works, or is stopped, does not train.
        works = max(main.busy_at, main.io_at) > rank.observed_at - LEFT_BEHIND_S
        trains = mains_train or works or main.is_stopped
        return ThreadSigns(trains=trains, works=trains, is_main=True)
    if entry:
        trains = own_entry == entry
    elif is_worker:  # Its tasks may have made the rank's calls, between two dumps.
        trains = bool(own_entry) and _is_training(thread)
    else:
        trains = bool(own_entry) and trained_at(rank) >= main.frozen_since + LEFT_BEHIND_S
    weight = _is_training(thread), thread.busy_at, thread.ran_at
    return ThreadSigns(trains=trains, weight=weight)


def _is_autograds(rank: Rank, thread: Thread) -> bool:
    """Return whether it runs a hook for another thread that is in `backward()`."""
    threads = rank.process.threads
    return (
        thread is not threads[0]
        and _is_native_callback(thread.stack)
        and any(t is not thread and meaning_of(t.stack).wait is Wait.BACKWARD for t in threads)
    )


@lru_cache(maxsize=256)
def _is_native_callback(stack: Stack | None) -> bool:
    return stack is not None and stack.is_called_from_native_code and not has_mark(stack, Mark.TASK)


def _is_training(thread: Thread) -> bool:
    return meaning_of(thread.stack).wait in _TRAINING_WAITS


def _entry_of(thread: Thread) -> str:
    """Return the outermost of the user's functions that it runs, or an empty string."""
    frames = thread.stack.frames if thread.stack else ()
    return next((frame.function for frame in reversed(frames) if not frame.location.package), "")
