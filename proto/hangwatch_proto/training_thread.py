"""Picks the thread that trains, for live ranks, series of samples, profiles and saved dumps."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

from hangwatch_proto.frames.locations import STANDARD_LIBRARY, LocatedFrame, own_frames
from hangwatch_proto.frames.waits import Wait

T = TypeVar("T")

_TRAINING_WAITS = (
    Wait.COLLECTIVE, Wait.BACKWARD, Wait.SETUP, Wait.BARRIER, Wait.DATALOADER, Wait.DEVICE,
)  # fmt: skip
_TRAINING_FOLDERS = ("torch/nn/", "torch/optim/", "torch/autograd/")
_IDLE_WAITS = (Wait.JOIN, Wait.FUTURE, Wait.QUEUE, Wait.LOCK, Wait.IO, Wait.SLEEP, Wait.EXITING)


class SeenStack(NamedTuple):
    """A stack that a thread was seen in, innermost first, and what it waits for by the table."""

    frames: Sequence[LocatedFrame]
    wait: Wait

    @property
    def is_training(self) -> bool:
        """Whether it is in a model, an optimizer, or a wait for peers, a GPU or the next batch."""
        return self.wait in _TRAINING_WAITS or any(
            frame.location.package and frame.location.short.startswith(_TRAINING_FOLDERS)
            for frame in own_frames(self.frames)
        )

    @property
    def is_called_from_native_code(self) -> bool:
        """Whether native code called its outermost frame, and not a script or `threading`."""
        if not self.frames or self.frames[-1].function == "<module>":
            return False
        return self.frames[-1].location.package != STANDARD_LIBRARY


class ThreadSigns(NamedTuple):
    """What the evidence shows of one thread. Of two threads, the first sign that differs wins."""

    runs_task: bool = False
    """It runs a task that Ray has given to the process."""
    trains: bool = False
    works: bool = False
    """It runs the job's own code, and does more than wait in one place."""
    is_main: bool = False
    weight: tuple[float, ...] = ()
    """Decides between threads that are alike otherwise."""


def signs_in(stacks: Collection[SeenStack], *, is_main: bool) -> ThreadSigns:
    """Return what a thread's distinct stacks show of it."""
    is_active = len(stacks) > 1 or any(stack.wait not in _IDLE_WAITS for stack in stacks)
    is_jobs = is_main or any(not f.location.is_known for stack in stacks for f in stack.frames)
    return ThreadSigns(
        trains=any(stack.is_training for stack in stacks),
        works=is_active and is_jobs,
        is_main=is_main,
        weight=(len(stacks),),
    )


def pick_training_thread(
    threads: Sequence[T],
    stacks_of: Callable[[T], Collection[SeenStack]],
    signs_of: Callable[[T, Collection[SeenStack]], ThreadSigns],
) -> T:
    """Return the one of a rank's threads that trains. There must be at least one.

    `signs_of` is `signs_in`, with whatever else the caller knows. Autograd's threads act for the
    thread that called `backward()`, so they come last of all. They are those on which native code
    calls torch's functions, or any function while another thread is in `backward()`.
    """
    seen = [stacks_of(thread) for thread in threads]
    in_backward = {at for at, each in enumerate(seen) if any(s.wait is Wait.BACKWARD for s in each)}

    def merit(at: int) -> tuple[bool, ThreadSigns]:
        is_autograds = bool(seen[at]) and all(
            stack.is_called_from_native_code
            and (stack.frames[-1].location.package == "torch" or in_backward - {at})
            for stack in seen[at]
        )
        return not is_autograds, signs_of(threads[at], seen[at])

    return threads[max(range(len(threads)), key=merit)]
