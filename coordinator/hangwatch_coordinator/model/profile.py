"""Declares the stack samples of a profile, and the result of comparing its ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Term, Wait


class Role(Term):
    """What a sampled thread is to its rank."""

    TRAINING = "training"
    WORKERS = "workers"
    """The DataLoader's worker processes."""
    OTHER = "other"


class RankLikeness(Term):
    """Whether the ranks of a profile spend their time alike."""

    DIFFER = "differ"
    TAKE_TURNS = "take_turns"
    ALIKE = "alike"
    UNKNOWN = "unknown"
    """Fewer than two ranks have enough samples."""


class Gap(Enum):
    """Why a rank has no samples."""

    UNREADABLE = auto()
    NO_TURN = auto()
    """It has ended, or its node has too many ranks for each to have had its turn."""
    NOT_BEGUN = auto()
    BROKEN_OFF = auto()
    BUSY = auto()
    DAMAGED = auto()


class ThreadSamples(NamedTuple):
    """The samples of one thread in one round."""

    name: str
    child_pid: int
    """0 for a thread of the rank itself."""
    round: int
    rate: int
    stacks: tuple[Stack, ...]
    counts: tuple[int, ...]

    def timed(self) -> Iterator[tuple[Stack, float]]:
        """Return each stack with the seconds that its samples stand for."""
        return zip(self.stacks, [count / self.rate for count in self.counts], strict=True)


@dataclass
class RankSamples:
    """The samples that one rank has sent, or the reason why it has sent none."""

    rank: int
    node: str
    threads: list[ThreadSamples] = field(default_factory=list)
    gap: Gap = Gap.NO_TURN
    """Why it has no samples. This means nothing if it has `threads`."""
    error: str = ""


@dataclass(frozen=True, eq=False)
class Place:
    """A place in the code at which a rank spends time.

    There is one object for each place, so they are compared by identity.
    """

    frame: Frame | None
    """A line of the user's code."""
    call: str = ""
    """What it is in, inside a library."""
    wait: Wait = Wait.NONE
    is_idle: bool = False
    """A worker that has no batch to load."""
    caller_depth: int | None = None
    """Set if it stands for all that the line calls, apart from waiting on others."""

    @property
    def waits_on_others(self) -> bool:
        """Whether time here goes to peers. The backward pass and the GPU hide such waits."""
        return self.is_idle or self.wait in (*WAITS_ON_PEERS, Wait.BARRIER, Wait.DEVICE)


class Track(NamedTuple):
    """The samples of one rank's threads of one role, summed up by place."""

    rank: int
    threads: list[ThreadSamples]
    samples: int
    shares: dict[Place, float]
    """The share of its time at each place, from 0 to 1."""


class Difference(NamedTuple):
    """A place at which some ranks spend another share of their time than the rest."""

    role: Role
    place: Place
    ranks: list[int]
    share: float
    others_share: float

    @property
    def is_extra_work(self) -> bool:
        return self.share > self.others_share and not self.place.waits_on_others


@dataclass(frozen=True)
class Profile:
    """What the samples of one job show."""

    ranks: list[RankSamples]
    tracks: dict[Role, list[Track]]
    verdict: RankLikeness
    differences: list[Difference]
    """Those that may slow the job come first."""
    turns_at: Place | None = None
    """Where ranks that take turns spend their extra time, if that is one place."""
