"""Tells what the time of a sampled stack goes to, for status, profiles and the split of a run."""

from collections.abc import Iterable
from enum import IntEnum, auto

from hangwatch_proto.frames.locations import is_torchs_loader
from hangwatch_proto.frames.waits import Wait


class Use(IntEnum):
    """What a moment of a training thread's time goes to."""

    WORK = auto()
    COLLECTIVE = auto()
    SYNC = auto()
    """A backward pass or a wait for the GPU. Either is partly work, and ends in collectives."""
    LOADING = auto()
    """Anything inside torch's DataLoader, which without workers runs the dataset's own code."""
    COLLECTING = auto()
    """Python's garbage collector. No stack shows it, so only the probe can tell."""

    @property
    def is_wait(self) -> bool:
        return self in WAITING_USES


WAITING_USES = frozenset([Use.COLLECTIVE, Use.SYNC])
_USE_BY_WAIT = {
    **dict.fromkeys((Wait.COLLECTIVE, Wait.SETUP, Wait.BARRIER), Use.COLLECTIVE),
    **dict.fromkeys((Wait.BACKWARD, Wait.DEVICE), Use.SYNC),
}


def use_of(files: Iterable[str], wait: Wait) -> Use:
    """Return what the time in a stack goes to, given its frames' files and what it waits for."""
    return Use.LOADING if any(map(is_torchs_loader, files)) else use_of_wait(wait)


def use_of_wait(wait: Wait) -> Use:
    """Return what the time in a wait goes to, whoever has called it."""
    return _USE_BY_WAIT.get(wait, Use.WORK)
