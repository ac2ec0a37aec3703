"""Sorts the failures in logs into attempts: a file may hold several, and several files one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from hangwatch_coordinator.catalog.errors.connections import PORT_DOWN
from hangwatch_coordinator.model.errors import ErrorKind, KnownError
from hangwatch_coordinator.model.saved import ErrorLine
from hangwatch_coordinator.offline.limits import OTHER_JOB_S, QUIET_S
from hangwatch_coordinator.offline.logs.events import (
    Crashed,
    Ended,
    KernelKill,
    NcclTimeout,
    Raised,
    Where,
    Writer,
)
from hangwatch_coordinator.offline.logs.times import LogTime, seconds_between

MOST_RANKS = 1 << 17
_KEPT_ATTEMPTS = 5
_STOPS_THE_JOB = (ErrorKind.TOLD_TO_STOP, ErrorKind.SCHEDULED_END, ErrorKind.NODE_FAILURE)


@dataclass
class Attempt:
    """Holds what logs say about the end of one attempt of a job.

    Its size grows with the number of ranks, and not with the length of the log.
    """

    raised: dict[Writer, Raised] = field(default_factory=dict)
    crashed: dict[Writer, Crashed] = field(default_factory=dict)
    timeouts: dict[int, NcclTimeout] = field(default_factory=dict)
    """The first timeout of each rank."""
    timed_out_groups: dict[str, Where] = field(default_factory=dict)
    counts: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By rank: the last enqueued and completed calls of the default group, as a peer timed out."""
    alarms: dict[int, Where] = field(default_factory=dict)
    """The ranks that told all others to dump, because of a timeout or an error."""
    cut_timeouts: dict[int, Where] = field(default_factory=dict)
    """The ranks with only a part of the watchdog's lines on a timeout, as at an excerpt's ends."""
    stuck_watchdogs: dict[int, Where] = field(default_factory=dict)
    error_lines: dict[ErrorLine, Where] = field(default_factory=dict)
    named: dict[int, ErrorLine] = field(default_factory=dict)
    """The ranks that an error line names as at fault, numbered within their group."""
    hosts: dict[str, str] = field(default_factory=dict)
    """The names of hosts, by the addresses that NCCL uses."""
    exits: dict[object, Ended] = field(default_factory=dict)
    stopped: dict[tuple[str, int], bool] = field(default_factory=dict)
    """By launcher and pid, those that it told to stop, and whether it then had to kill them."""
    stopping_at: dict[str, Where] = field(default_factory=dict)
    """By launcher, the line at which it began to do so."""
    endings: dict[KnownError, Where] = field(default_factory=dict)
    """The lines that say what ended the job from outside."""
    dump_file: str | None = None
    """A file that Flight Recorder wrote. It is empty if the log tells of a dump but not where."""
    world_size: int = 0
    """The least that the log allows."""
    time: LogTime | None = None
    """That of its last known line."""
    number: int = 0
    folder_number: int | None = None
    slurm_job: int | None = None
    """These two come from the path of the log, if it has them."""
    has_gone_on: bool = False
    """More steps follow the request to stop."""
    is_abridged: bool = False
    """Ray has left out the lines that were like those of another rank."""

    def __bool__(self) -> bool:
        """Whether anything in it shows a failure."""
        is_raised = any(each.may_be_fatal for each in self.raised.values())
        waited = self.timeouts or self.cut_timeouts or self.counts or self.stuck_watchdogs
        has_ended = self.crashed or self.exits or self.endings
        is_logged = any(line.error is not PORT_DOWN for line in self.error_lines)
        return bool(is_raised or waited or has_ended or is_logged)

    @property
    def stop_requests(self) -> list[Where]:
        """The lines at which the job was told to stop."""
        return [at for error, at in self.endings.items() if error.kind in _STOPS_THE_JOB]

    def add(self, later: "Attempt") -> None:
        """Take in the lines of a later part of the same attempt."""
        for each in fields(self):
            if isinstance(table := getattr(self, each.name), dict):
                for key, value in getattr(later, each.name).items():
                    if key not in table or _is_replaced_by(key, table[key], value):
                        put_bounded(table, key, value)
        self.world_size = max(self.world_size, later.world_size)
        self.time = later.time or self.time
        if later.dump_file is not None:
            self.dump_file = self.dump_file or later.dump_file
        self.is_abridged |= later.is_abridged
        self.has_gone_on |= later.has_gone_on

    def is_followed_by(self, later: "Attempt") -> bool:
        """Return whether the next lines of a file are of a new attempt: no process fails twice."""
        printed = [w.rank for w, each in later.raised.items() if each.is_fatal and each.stack]
        gap_s = seconds_between(self.time, later.time)
        is_over = bool(gap_s and self.stop_requests)
        is_later = gap_s is None or gap_s > QUIET_S
        return (
            not self.exits.keys().isdisjoint(later.exits)
            or any(("rank", rank) in self.exits for rank in (*printed, *later.timeouts))
            or any(self._has_traceback(rank) for rank in printed if rank is not None)
            # A rank may time out on each of its groups.
            or (is_later and (is_over or not self.timeouts.keys().isdisjoint(later.timeouts)))
        )

    def _has_traceback(self, rank: int) -> bool:
        raised = self.raised.get(Writer(rank))
        return bool(raised and raised.is_fatal and raised.stack)

    def contradicts(self, other: "Attempt") -> bool:
        """Return whether another file is of another job. It may also repeat this one's lines."""
        numbers = {self.folder_number, other.folder_number}, {self.slurm_job, other.slurm_job}
        if any(len(each - {None}) > 1 for each in numbers):
            return True
        if abs(seconds_between(self.time, other.time) or 0) > OTHER_JOB_S:
            return True
        own, theirs = self._outcomes(), other._outcomes()
        return any(own[key] != theirs[key] for key in own.keys() & theirs.keys())

    def _outcomes(self) -> dict[object, object]:
        found: dict[object, object] = {key: (e.code, e.pid) for key, e in self.exits.items()}
        found.update((rank, each.sequence) for rank, each in self.timeouts.items())
        found.update((w, each.text) for w, each in self.raised.items() if w.rank is not None)
        return found


def put_bounded(table: dict[Any, Any], key: object, value: object) -> None:
    """Put an entry into a table, and drop the oldest one if the table is over its limit."""
    table[key] = value
    if len(table) > 2 * MOST_RANKS:
        del table[next(iter(table))]


def _is_replaced_by(key: object, value: object, later: object) -> bool:
    """Return whether a later entry says more than the one under its key, and so replaces it.

    Processes whose lines have no rank share one entry, and a failure of their own says the most.
    """
    if isinstance(key, Writer) and isinstance(value, Raised) and isinstance(later, Raised):
        says_more = key.rank is None and later.is_fatal and later.is_own and not value.is_own
        return says_more or not (value.is_fatal or later.kind is ErrorKind.CHILD_FAILED)
    return value is False


class Timeline:
    """Splits the lines of one file into attempts. Of many, it keeps the first and the last few."""

    def __init__(self) -> None:
        self.pending = Attempt()
        """The lines since the last cut, which are all of one attempt."""
        self.kernel_kills: dict[int, KernelKill] = {}
        self.has_ignored_ranks = False
        self._attempts = [Attempt()]
        self._has_restarted = False

    @property
    def was_told_to_stop(self) -> bool:
        return bool(self._attempts[-1].stop_requests)

    @property
    def unfinished(self) -> list[Attempt]:
        """The parts of the last attempt whose errors no exit has borne out yet."""
        return [each for each in (self.pending, self._attempts[-1]) if not each.exits]

    def admits(self, rank: int) -> bool:
        """Return whether a rank is below the limit, and remember if one was not."""
        self.has_ignored_ranks |= rank >= MOST_RANKS
        return rank < MOST_RANKS

    def go_on(self) -> None:
        """Note that the job made more steps after it was told to stop."""
        self._attempts[-1].has_gone_on = self.was_told_to_stop

    def restart(self) -> None:
        """Take the next failure to be of a new attempt, even if its lines have no time."""
        self._has_restarted = True

    def cut(self) -> None:
        """Add the pending lines to the last attempt or a new one. Call it wherever one may end."""
        last = self._attempts[-1]
        if (self._has_restarted and self.pending) or last.is_followed_by(self.pending):
            self._has_restarted = False
            self._attempts.append(Attempt(number=last.number + 1))
            del self._attempts[1 : 1 - _KEPT_ATTEMPTS]
        self._attempts[-1].add(self.pending)
        self.pending = Attempt()

    def attempts(self) -> list[Attempt]:
        self.cut()
        return self._attempts


def merged(files: Iterable[Sequence[Attempt]]) -> list[Attempt]:
    """Return the failed attempts in all files, the oldest first.

    The last attempts of all files go together, and so on backwards.
    """
    by_age: list[list[Attempt]] = []
    for attempts in files:
        for age, attempt in enumerate(reversed(attempts)):
            by_age += [[]] if age == len(by_age) else []
            same = next((each for each in by_age[age] if not each.contradicts(attempt)), None)
            if same is None:
                by_age[age].append(attempt)
            else:
                same.add(attempt)
                same.number = max(same.number, attempt.number)
    failed = [attempt for attempts in reversed(by_age) for attempt in attempts if attempt]
    return sorted(failed, key=lambda attempt: (attempt.slurm_job or 0, attempt.folder_number or 0))
