"""What diagnosis concludes about single ranks and their threads."""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from hangwatch_coordinator.model.advice import StallCause
from hangwatch_coordinator.model.evidence import LoopCounter, Process, Rank, Thread
from hangwatch_coordinator.model.records import Call
from hangwatch_coordinator.model.stacks import Frame, Guard, Stack, user_frame_of
from hangwatch_coordinator.model.terms import Activity, Cause, Wait

StepKey = tuple[str, str]
"""The function and the name of the job's step counter."""


class Role(Enum):
    """What a thread is to the one that waits for it."""

    THREAD = auto()
    CHILD = auto()
    DATA_WORKER = auto()


@dataclass(slots=True)
class WaitLink:
    """A thread, what it waits for, and the next thread along that wait if it is known."""

    process: Process
    thread: Thread
    wait: Wait
    since: float
    """Neither it nor anything that it depends on has worked or moved since."""
    role: Role = Role.THREAD
    next: "WaitLink | None" = None

    @property
    def chain(self) -> list["WaitLink"]:
        return [self, *self.next.chain] if self.next else [self]

    @property
    def user_frame(self) -> Frame | None:
        return user_frame_of(self.thread.stack)


class Detail(Enum):
    """What more there is to say about a rank that is waiting or unknown."""

    IN_SETUP = auto()
    """It sets up a group or a communicator, which may take minutes and still end well."""
    GPU_SPINS = auto()
    """Only its spinning GPU shows that it waits."""
    GPU_UNREAD = auto()
    """It burns CPU, on a GPU that gives no reading."""
    MAY_RUN_LONG_KERNEL = auto()
    """As GPU_UNREAD, and the records show a call that lacks no member."""
    UNREADABLE = auto()
    """Its stack cannot be read, and the kernel shows no work."""
    OLD_STACK = auto()
    """Its last stack is too old to tell, and the kernel shows no work."""


class Span(NamedTuple):
    """The time over which something was seen to stand still."""

    since: float
    until: float


class Assessment(NamedTuple):
    """Whether one rank can still move, and if not, since when and why."""

    rank: Rank
    thread: Thread
    """The thread that trains, which need not be the main thread."""
    stack: Stack | None
    """That thread's stack, with the frames of an autograd hook that runs for it."""
    step: LoopCounter | None
    activity: Activity
    since: float
    until: float
    """It was seen unmoved from `since` to `until`."""
    blocked_by: StallCause | None = None
    """What others would be held up by. Set if it is blocked or idle, or its agent is silent."""
    detail: Detail | None = None
    link: WaitLink | None = None
    """The local wait that its thread is in, and where that leads."""
    unproven_wait: Span | None = None
    """Its counts stand on an unfinished call, but no record shows that the call cannot finish."""

    @property
    def cause(self) -> Cause | None:
        return self.blocked_by.cause if self.blocked_by else None

    def instead(
        self,
        activity: Activity,
        since: float,
        until: float,
        blocked_by: StallCause | None = None,
        detail: Detail | None = None,
        link: WaitLink | None = None,
    ) -> "Assessment":
        """Return another assessment of the same rank, thread, stack and step."""
        located = self.rank, self.thread, self.stack, self.step
        return Assessment(*located, activity, since, until, blocked_by, detail, link)


class FirstAssessments(NamedTuple):
    """What the evidence indicates for the ranks of a job, before their records are matched."""

    seen: list[Assessment]
    """For each rank, by its exit, or else its readings and what they mean beside the others'."""
    by_counts: Mapping[int, Assessment]
    """By rank number, the waits that counts of calls show and the readings miss."""

    def assuming_counted_waits(self) -> list[Assessment]:
        """Return the assessments that the ranks have if the records bear out all counts."""
        counted = self.by_counts
        return [counted.get(each.rank.rank, each) for each in self.seen] if counted else self.seen


class RecordProof(NamedTuple):
    """What the records of a job show about the ranks whose counts stand on an unfinished call."""

    waiting: Container[int] = frozenset()
    """The numbers of those whose call cannot finish as things are."""
    may_complete: bool = False
    """Some call lacks no member, so a kernel that is queued before it may only be long."""


@dataclass(eq=False)
class StackGroup:
    """The ranks that are at one place in the code."""

    stack: Stack | None
    members: list[Assessment]
    call: Call | None = None
    """The recorded call that they are in. The stack is then the one that made it."""
    bystanders: int = 0
    """Further ranks at that place, which only wait behind these."""
    guard: Guard | None = None
    """The condition that it alone is under, from where the stacks part."""
    is_lone: bool = False
    """The records show that the call is new, and that no other rank has made it."""
    has_odd_count: bool = False
    """Its members got there with more or fewer calls than the bystanders."""
    was_visited: bool = False
    """A member was there while the job was healthy, by its samples or its record."""
    is_usual: bool = False
    """It was visited, or is a place that every job comes to."""
    is_odd: bool = False
    """Its history shows that it is somewhere it does not normally wait."""

    @property
    def is_under_rank_check(self) -> bool:
        return self.guard is not None and self.guard.block.checks_rank

    @property
    def size(self) -> int:
        return len(self.members) + self.bystanders

    @cached_property
    def numbers(self) -> list[int]:
        """The numbers of its ranks. `members` must not change once this has been read."""
        return [member.rank.rank for member in self.members]

    @cached_property
    def steps(self) -> Counter[int]:
        """How many of its members are at each step."""
        return Counter([member.step.value for member in self.members if member.step])

    @property
    def step(self) -> int | None:
        """The step that most of its members are at, or the latest of several such."""
        return max(self.steps, key=lambda value: (self.steps[value], value), default=None)
