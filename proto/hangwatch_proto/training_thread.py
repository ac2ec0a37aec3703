"""Picks the thread that trains, for live ranks, samples, profiles and saved dumps alike."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class ThreadSigns(NamedTuple):
    """What the evidence shows of one thread. Of two threads, the first sign that differs wins."""

    runs_task: bool = False
    """It runs a task that Ray has given to the process."""
    trains: bool = False
    """It was seen in torch's training code: a collective, backward, a model, or the next batch."""
    works: bool = False
    """It runs the job's own code, and does more than wait in one place."""
    is_main: bool = False
    weight: tuple[float, ...] = ()
    """Decides between threads that are alike otherwise, such as by their numbers of samples."""


def pick_training_thread(
    threads: Iterable[T], signs_of: Callable[[T], ThreadSigns], is_autograds: Callable[[T], bool]
) -> T:
    """Return the one of a rank's threads that trains. There must be at least one.

    Autograd's threads act for the thread that called `backward()`, so they come last of all.
    """
    return max(threads, key=lambda thread: (not is_autograds(thread), signs_of(thread)))
