"""What single lines of a log, and tracebacks, say."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from hangwatch_coordinator.catalog.errors import PEER_ERROR
from hangwatch_coordinator.model.stacks import Stack

DEFAULT_GROUP = "0"
_FROM_TORCH = re.compile(r"RuntimeError|torch\.distributed\.|Dist[A-Z]|\[|NCCL")
"""A download can be reset by its peer or time out too, and that is the rank's own failure."""
_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms for|Watchdog caught collective|to pass monitoredBarrier"
    r"|Application timeout caused pair closure|clients joined|wait timeout after|Socket Timeout"
    r"|timed out in blocking wait|Timed out initializing process group|Timeout waiting for key"
    r"|client socket has timed out|NCCL operation timed out|Work timed out during finalize"
)
_ABORTED = re.compile(
    r"communicator was aborted|Connection was likely closed|ncclCommAbort"
    r"|Rendezvous(?:Connection|Closed)Error|successfully reached monitoredBarrier"
)
_CANNOT_LISTEN = "server socket has failed to listen"
_MISMATCH = "Detected mismatch between collectives"
_AWAITED = re.compile(
    r"\[Rank (?P<a>0)\]: Ranks? (\d{1,5}(?:, \d{1,5})*) failed to pass monitoredBarrier"
    r"|\[(?P<b>\d+)\] is setting up NCCL communicator and retr\w+ ncclUniqueId from \[(0)\]"
)
_WORKER = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? (\d{1,10})[\d, ]*\) "
    r"(?:is killed by signal: ([A-Z][a-z ]+)|exited unexpectedly)"
)
_TOLD_TO_STOP = re.compile(
    r"KeyboardInterrupt|SIGTERMException|SystemExit|killed by signal: (?:Terminated|Interrupt)"
)


class Where(NamedTuple):
    """A line of a log."""

    file: str
    line: int
    clock: float | None = None
    """Seconds since the start of the year, if the line has a time."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def is_before(self, other: "Where") -> bool | None:
        """None if nothing puts them in order."""
        if self.clock is not None and other.clock is not None and self.clock != other.clock:
            return self.clock < other.clock
        return self.line < other.line if self.file == other.file else None


class Writer(NamedTuple):
    """The process that printed a line, as far as the line shows."""

    rank: int | None = None
    prefix: str = ""
    """What else tells it from the others."""


@dataclass(frozen=True)
class Raised:
    """An exception, from a traceback or from NCCL's watchdog."""

    text: str
    stack: Stack | None
    where: Where
    is_fatal: bool = True
    """False if it may have been caught and logged."""
    is_after_order: bool = False
    """It follows from an order to stop the whole job."""

    @property
    def is_timeout(self) -> bool:
        return bool(_FROM_TORCH.match(self.text) and _TIMED_OUT.search(self.text))

    @property
    def has_lost_peer(self) -> bool:
        is_lost = PEER_ERROR.search(self.text) or _ABORTED.search(self.text)
        is_other = self.is_timeout or self.is_after_order or _CANNOT_LISTEN in self.text
        return bool(_FROM_TORCH.match(self.text) and is_lost) and not is_other

    @property
    def is_mismatch(self) -> bool:
        """With TORCH_DISTRIBUTED_DEBUG=DETAIL, all ranks raise this in place of a deadlock."""
        return _MISMATCH in self.text

    @property
    def is_own(self) -> bool:
        """As opposed to following from what another process did."""
        is_in_call = self.is_timeout or self.has_lost_peer or self.is_mismatch
        return not (is_in_call or self.is_after_order or _TOLD_TO_STOP.search(self.text))

    @property
    def lost_worker(self) -> tuple[int, str] | None:
        """The pid of a DataLoader worker that died, and the name of the signal if it is given."""
        found = _WORKER.search(self.text)
        return (int(found[1]), found[2] or "") if found else None

    def awaited(self, rank: int) -> list[int]:
        """The ranks that a timeout names, if the numbers within its group are the global ones."""
        found = _AWAITED.search(self.text) if self.is_timeout else None
        if not found or int(found["a"] or found["b"]) != rank:
            return []
        return list(map(int, (found[2] or found[4]).split(",")))

    def continued(self, rest: str) -> "Raised":
        """With the next lines, if a terminal wrapped away the part that tells of a peer."""
        if not (self.is_own and _FROM_TORCH.match(self.text)):
            return self
        longer = (replace(self, text=self.text + gap + rest) for gap in ("", " "))
        return next((each for each in longer if not each.is_own), self)

    def chained_to(self, later: "Raised") -> "Raised":
        """The last of a chain is the telling one, unless another process is what it is about."""
        telling = later if self.is_own and later.is_own else self
        if self.lost_worker and later.lost_worker:
            telling = replace(later, text=self.text)
        return replace(telling, is_fatal=self.is_fatal or later.is_fatal)


@dataclass(frozen=True)
class Crashed:
    """faulthandler's words as a signal ended a process."""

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


class KernelKill(NamedTuple):
    """The kernel's report of an OOM kill."""

    pid: int
    name: str
    resident_bytes: int
    is_of_cgroup: bool
    where: Where
