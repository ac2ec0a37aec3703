"""Finds the thread that trains in each rank, from its stack, its clocks and the other ranks."""

from collections.abc import Collection, Sequence
from functools import partial

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.diagnosis.ranks.limits import LEFT_BEHIND_S
from hangwatch_coordinator.diagnosis.ranks.progress import trained_at
from hangwatch_coordinator.model.evidence import NEVER, Rank, Thread
from hangwatch_coordinator.model.memo import Memo
from hangwatch_coordinator.model.stacks import Stack, user_frame_of
from hangwatch_coordinator.model.terms import Wait
from hangwatch_proto.training_thread import SeenStack, ThreadSigns, pick_training_thread, signs_in


@Memo
def is_worker(main: Stack | None) -> bool:
    """Return whether a main thread is that of a worker, whose tasks may run on other threads."""
    return has_mark(main, Mark.WORKER)


def does_a_main_train(ranks: Sequence[Rank]) -> bool:
    """Return whether some rank's main thread is seen to train."""
    return any(_is_training[rank.process.threads[0].stack] for rank in ranks)


def training_threads(ranks: Sequence[Rank], *, mains_train: bool) -> list[Thread]:
    """Return the thread that trains, for each rank.

    Ranks run one program, so what one rank shows counts for all: that its main thread trains, or
    else the function that its training thread runs.
    """
    entry = "" if mains_train else _training_entry(ranks)
    return [
        pick_training_thread(threads, _stacks_of, partial(_signs, rank, mains_train, entry))
        if len(threads := rank.process.threads) > 1
        else threads[0]
        for rank in ranks
    ]


def seen(stack: Stack | None) -> SeenStack:
    """Return a stack as the picker of the training thread takes it."""
    return SeenStack(stack.frames if stack else (), meaning_of(stack).wait)


def autograd_thread_of(rank: Rank) -> Thread | None:
    """Return the thread on which autograd runs a Python hook for a rank that is in `backward()`."""
    for thread in rank.process.threads[1:]:
        if _may_be_hook[thread.stack]:
            return thread
    return None


def unseen_thread_called_at(rank: Rank, thread: Thread) -> float:
    """Return when a rank last made a call, if `thread` is a main thread that does not train.

    Another thread must then have made the call. That one may be unseen, since an agent may send
    only the main thread while the counts move. In any other case, return `NEVER`.
    """
    is_idle = thread is rank.process.main_thread and not _is_training[thread.stack]
    return rank.call_counts.changed_at if rank.call_counts and is_idle else NEVER


def _stacks_of(thread: Thread) -> list[SeenStack]:
    return [seen(thread.stack)]


def _signs(
    rank: Rank, mains_train: bool, entry: str, thread: Thread, stacks: Collection[SeenStack]
) -> ThreadSigns:
    """Return the signs that a thread trains, by its stack, its clocks and the other ranks."""
    main, own_entry = rank.process.main_thread, _entry_of(thread)
    is_training = signs_in(stacks, is_main=thread is main).trains
    if is_worker[main.stack] and has_mark(thread.stack, Mark.TASK):
        # Ray's own tasks, such as a poll of the status, have none of the user's code.
        is_users = user_frame_of(thread.stack) is not None
        return ThreadSigns(True, is_training, is_users, thread is main, (thread.busy_at,))
    if thread is main:
        # One stack cannot show that a main thread which works, or is stopped, does not train.
        works = max(main.busy_at, main.io_at) > rank.observed_at - LEFT_BEHIND_S
        trains = mains_train or works or main.is_stopped
        return ThreadSigns(trains=trains, works=trains, is_main=True)
    if entry:
        trains = own_entry == entry
    elif is_worker[main.stack]:  # Its tasks may have made the rank's calls, between two dumps.
        trains = bool(own_entry) and is_training
    else:
        trains = bool(own_entry) and trained_at(rank) >= main.frozen_since + LEFT_BEHIND_S
    return ThreadSigns(trains=trains, weight=(is_training, thread.busy_at, thread.ran_at))


def _training_entry(ranks: Sequence[Rank]) -> str:
    """Return the function of a thread that waits for its peers, or an empty string.

    A thread in `backward()` comes first, as one in a collective may be running its hook.
    """
    threads = [thread for rank in ranks for thread in rank.process.threads[1:]]
    entries = (
        _entry_of(thread)
        for wait in (Wait.BACKWARD, Wait.COLLECTIVE)
        for thread in threads
        if meaning_of(thread.stack).wait is wait
    )
    return next(filter(None, entries), "")


@Memo
def _is_training(stack: Stack | None) -> bool:
    return seen(stack).is_training


@Memo
def _may_be_hook(stack: Stack | None) -> bool:
    return seen(stack).is_called_from_native_code and not has_mark(stack, Mark.TASK)


def _entry_of(thread: Thread) -> str:
    """Return the outermost of the user's functions that a thread runs, or an empty string."""
    frames = thread.stack.frames if thread.stack else ()
    return next((frame.function for frame in reversed(frames) if not frame.location.package), "")
