"""The evidence and findings that only a dead job's logs and Flight Recorder dumps give."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.collectives import MatchedCollective, UnmatchedTransfer
from hangwatch_coordinator.model.errors import KnownError
from hangwatch_coordinator.model.evidence import Job, Snapshot
from hangwatch_coordinator.model.findings import Finding
from hangwatch_coordinator.model.stacks import Stack


class Clue(Enum):
    """What points at a rank in a log."""

    NAMED = auto()
    """Another rank's timeout names it."""
    BEHIND = auto()
    """It timed out in an earlier call than the rest."""
    LATE = auto()
    """Others timed out, and it only found them gone."""


@dataclass(frozen=True)
class Suspects:
    """The ranks that a log points at, and how."""

    clue: Clue
    ranks: Sequence[int]


@dataclass(slots=True)
class Sighting(Snapshot):
    """What logs and Flight Recorder add to a rank's stack dump, or tell in place of one."""

    has_stack_dump: bool = False
    is_in_call: bool = False
    """It had a collective, a send or a receive unfinished, or failed in one."""
    has_timed_out: bool = False
    has_lost_peer: bool = False
    is_unheard: bool = False
    """Nothing in the input is from the rank itself."""


@dataclass(frozen=True)
class UnplacedFailure:
    """The failure of a process whose rank the log does not give."""

    text: str = ""
    code: int | None = None
    stack: Stack | None = None
    is_timeout: bool = False
    has_lost_peer: bool = False


@dataclass(frozen=True)
class Watchdog:
    """How much the timeouts that NCCL's watchdog logged can tell."""

    names_calls: bool
    """Its lines give the number of each call that timed out. From torch 2.15 they do not."""
    may_have_bystanders: bool
    """All timeouts are on subgroups, and a rank that is silent need not be a member of any."""
    has_several_groups: bool
    """Calls timed out on several groups, and the log does not say which one held up the rest."""
    dump_file: str | None
    """A dump that it wrote. Empty if the log does not say where, and None if it tells of none."""


@dataclass(slots=True)
class SavedJob(Job):
    """A job as it stood at its first failure. Each rank's `snapshot` is a `Sighting`."""

    ending: KnownError | None = None
    """What a scheduler or a launcher says has ended it from outside."""
    unplaced: UnplacedFailure | None = None
    is_size_known: bool = False
    """If not, there may be ranks above the highest that the input mentions."""
    has_records: bool = False
    has_guessed_members: bool = False
    has_moved: bool = False
    """It made calls between the dumps of one rank and another."""
    as_early: Sequence[int] = ()
    """Ranks with a failure of their own that is not known to be later than the first."""
    alike: Sequence[int] = ()
    """Other ranks that raised the same exception as the first, on the same line."""
    suspects: Suspects | None = None
    watchdog: Watchdog | None = None
    """None unless the log has timeouts of NCCL."""
    has_only_exit: bool = False
    """The first failure is an exit code with no error, and a timeout ends with the same."""
    is_abridged: bool = False
    """Lines of the log or a dump are lost, so a rank's silence shows nothing."""


@dataclass(frozen=True, kw_only=True)
class Absence(Finding):
    """Ranks waited for, or lost their connection to, others of which the input shows no failure."""

    waiting: Sequence[Assessment]
    absent: Sequence[Assessment]
    """Empty if every rank that the input mentions is among the waiting."""
    is_recorded: bool
    """Counts of calls show that they had not made the awaited one."""
    clue: Clue | None
    """What else shows that it is they."""
    collectives: Sequence[MatchedCollective]
    transfers: Sequence[UnmatchedTransfer]
    """The sends and receives whose peers never made the opposite call."""


@dataclass(frozen=True, kw_only=True)
class UnplacedEnd(Finding):
    """The job was ended from outside, or by a process whose rank is not known."""
