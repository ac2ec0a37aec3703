"""The events that a log tells of: exceptions, crashes, timeouts, exits and OOM kills."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from hangwatch_coordinator.catalog.errors import UNKNOWN_ERROR, error_in, error_of_chain, find_error
from hangwatch_coordinator.diagnosis.deaths.exceptions import can_be_root_cause, is_loop_end
from hangwatch_coordinator.model.errors import ErrorKind, KnownError, Source
from hangwatch_coordinator.model.evidence import Failure
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.offline.logs.times import LogTime, seconds_between
from hangwatch_coordinator.offline.source_code import SourceCode

DEFAULT_GROUP = "0"
TEXT_CHARS = 600
"""How much of an error's text is kept."""


def error_text(text: str, source: SourceCode) -> str:
    """Return an error's text as it is kept: masked while its secrets are whole, and then cut."""
    return source.mask_prose(text[: 4 * TEXT_CHARS])[:TEXT_CHARS]


def quoted_error(text: str, source: SourceCode) -> str:
    """Return the same of a line with no traceback, which a post may have wrapped in Markdown."""
    return error_text(text.strip(" `*_"), source)


class Where(NamedTuple):
    """The file, number and time of a line in a log."""

    file: str
    line: int
    time: LogTime | None = None
    part: int = 0
    """Its place among the printed lines that share one line of the file."""
    host: str = ""
    """The host that the line's prefix names, if any."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def is_before(self, other: "Where") -> bool | None:
        """Return whether it was written before the other line, or None if nothing shows that."""
        if gap_s := seconds_between(self.time, other.time):
            return gap_s > 0
        is_earlier = (self.line, self.part) < (other.line, other.part)
        return is_earlier if self.file == other.file else None


class Writer(NamedTuple):
    """The process that printed a line, as far as the line shows."""

    rank: int | None = None
    prefix: str = ""
    """What else tells it from the others."""


LAUNCHER = Writer(None, "launcher")


@dataclass(frozen=True)
class Raised:
    """An exception, from a traceback or from NCCL's watchdog."""

    text: str
    stack: Stack | None
    where: Where
    is_fatal: bool = True
    """False if it may have been caught and logged."""
    may_be_last: bool = False
    """Though it may have been caught, it counts as the job's end if no other end shows."""
    is_from_handler: bool = False
    """Its traceback has a heading and only the job's own frames, as a handler's usually has."""
    follows_stop_request: bool = False
    """It came after the whole job was told to stop, and is only a consequence of that."""
    raised_by: tuple[int, ...] = ()
    """If a library raises it on all ranks, those that had the error, numbered within its group."""
    led_to: "Raised | None" = None
    """The loss of a peer while this one was being handled."""

    def failure(self, at: float = 0.0) -> Failure:
        """Return it as the probe of a live rank would have told of it."""
        own = Failure(self.text, at, self.stack)
        return replace(self.led_to.failure(at), cause=own) if self.led_to else own

    @property
    def error(self) -> KnownError:
        return error_in(self.text)

    @property
    def may_be_fatal(self) -> bool:
        """Whether it can be the job's end. One from a handler can only if the table knows it."""
        if self.is_fatal or not self.may_be_last:
            return self.is_fatal
        return not (self.is_from_handler and self.error is UNKNOWN_ERROR)

    @property
    def kind(self) -> ErrorKind:
        return ErrorKind.TOLD_TO_STOP if self.follows_stop_request else self.error.kind

    @property
    def is_timeout(self) -> bool:
        return self.kind is ErrorKind.TIMED_OUT

    @property
    def has_lost_peer(self) -> bool:
        return self.kind is ErrorKind.LOST_PEER

    @property
    def is_mismatch(self) -> bool:
        return self.kind is ErrorKind.CALLS_DIFFER

    @property
    def is_own(self) -> bool:
        """Whether the process failed by itself, and not because of what another one did."""
        return can_be_root_cause(self.kind)

    @property
    def lost_worker(self) -> tuple[int, str] | None:
        """The pid of a DataLoader worker that died, and the name of the signal if it is given."""
        details = find_error(Source.EXCEPTION, self.text).details
        return (int(details["worker"]), details.get("signal", "")) if "worker" in details else None

    def awaited(self, rank: int) -> list[int]:
        """Return the ranks that a timeout names, if its group's numbers are the global ones."""
        details = find_error(Source.EXCEPTION, self.text).details
        is_global = details.get("waiter") == str(rank)
        return list(map(int, details["awaited"].split(","))) if is_global else []

    def continued(self, rest: str) -> "Raised":
        """Return it with its next lines, if a terminal wrapped away the part about a peer."""
        longer = (replace(self, text=self.text + gap + rest) for gap in ("", " "))
        telling = (
            each
            for each in longer
            if not each.is_own and (each.kind is not ErrorKind.TOLD_TO_STOP or each.lost_worker)
        )
        return next(telling, self) if self.is_own else self

    def chained_to(self, later: "Raised") -> "Raised":
        """Return the more telling of two chained exceptions.

        That is the later one, unless either is about another process.
        """
        if self.raised_by and not later.is_fatal:  # The error of a further rank.
            return self
        if named := find_error(Source.EXCEPTION, self.text).details.get("raised_by"):
            return replace(self, text=later.text, raised_by=tuple(map(int, named.split(","))))
        telling = later if (self.is_own and later.is_own) or is_loop_end(self.failure()) else self
        is_root = self.error.cause and error_of_chain(later.error, self.error) is not later.error
        if later.kind is ErrorKind.CHILD_FAILED:
            telling = self
        elif telling is self and self.is_own and later.has_lost_peer:
            telling = replace(self, led_to=later)
        elif (self.lost_worker and later.lost_worker) or (is_root and telling is later):
            telling = replace(later, text=self.text)
        is_fatal, may_be_last = (
            self.is_fatal or later.is_fatal,
            self.may_be_last or later.may_be_last,
        )
        return replace(telling, is_fatal=is_fatal, may_be_last=may_be_last)


@dataclass(frozen=True)
class Crashed:
    """A fatal signal, with the stack that faulthandler printed for it."""

    signal: int
    stack: Stack | None
    where: Where


@dataclass
class NcclTimeout:
    """A call that NCCL's watchdog gave up on."""

    sequence: int | None
    """None if the log does not say, as from torch 2.15."""
    operation: str
    """Empty if the line that names it is missing."""
    elements: int | None
    where: Where
    rank_in_group: int | None = None
    group: str = ""
    """Empty if the log does not say, as before torch 2.3."""
    last_enqueued: int = 0
    stack: Stack | None = None
    is_between_two: bool = False
    """It gathers or scatters, and its sizes show that its group has two ranks."""

    @property
    def collective_number(self) -> int | None:
        """None for sends and receives, which are numbered apart. A coalesced call may be those."""
        return None if self.operation in ("send", "recv", "coalesced") else self.sequence


@dataclass(frozen=True)
class Ended:
    """A launcher's report that one of its processes has ended."""

    code: int
    where: Where
    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None
    """Slurm's number, which is a rank unless the task is itself a launcher."""
    pid: int = 0
    host: str = ""
    launcher: str = ""
    """Set if the launcher reports it as the failure that made it stop the rest."""
    is_root_cause: bool = False
    """torchrun's summary calls it so, and lists it last."""


class KernelKill(NamedTuple):
    """The kernel's report of an OOM kill."""

    pid: int
    name: str
    resident_bytes: int
    is_of_cgroup: bool
    where: Where
