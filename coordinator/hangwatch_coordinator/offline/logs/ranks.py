"""Works out which rank each failure in a log is of. Launchers number their processes apart."""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, field, replace

from hangwatch_coordinator.catalog.errors.peers import VAGUE_NCCL_ERRORS
from hangwatch_coordinator.catalog.errors.schedulers import OUT_OF_MEMORY
from hangwatch_coordinator.diagnosis.deaths.exit_codes import STOPPED_CODES, VICTIM_CODES
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.offline.logs.attempts import MOST_RANKS, Attempt
from hangwatch_coordinator.offline.logs.events import (
    LAUNCHER,
    Crashed,
    Ended,
    NcclTimeout,
    Raised,
    Where,
    Writer,
)

_TASK = re.compile(r"(\d{1,6}):|\[(\d{1,6})\]|\[(?:\d+,)?(\d{1,6})\]<std\w+>:")
_LOCAL_RANK = re.compile(r"\[default(\d{1,4})\]:")
_LABELLED_RANK = re.compile(
    r"(?i:(?<![\w-])(?<!local )(?<!node )(?<!\[TC\]\[)(?:global_)?rank=(\d{1,5})\b"
    r"|\[(?:global[ _])?rank[ :_-]{0,2}(\d{1,5})(?:/\d+)?\]|^rank ?(\d{1,5})\]?:)"
    r"|\((?:Vllm)?Worker[_ ]TP(\d{1,4})(?:_EP\d+)? pid=|^\[ ?TP(\d{1,4})(?: EP\d+)?\]"
)
"""As loggers label a rank's lines. vLLM and SGLang give only `TP` if they have no other groups."""
_SIGNED = re.compile(r"\w+: Rank (\d{1,5})(?::|, node) ")
"""Megatron's checks begin their message with the rank that raises it."""
_SHELL_SIGNALS = range(129, 144)


@dataclass
class LoggedRank:
    """Holds what logs say about one rank."""

    raised: Raised | None = None
    crashed: Crashed | None = None
    ended: Ended | None = None
    timeout: NcclTimeout | None = None
    counts: tuple[int, int] | None = None
    alarm: Where | None = None
    """Another line says that it timed out, and its own are missing."""
    stuck_watchdog: Where | None = None
    host: str = ""
    was_stopped: bool = False
    """Its launcher ended it, because of something else."""

    @property
    def timed_out_at(self) -> Where | None:
        if self.timeout:
            return self.timeout.where
        return self.raised.where if self.raised and self.raised.is_timeout else self.alarm

    @property
    def has_lost_peer(self) -> bool:
        return bool(self.raised and self.raised.has_lost_peer)

    @property
    def errors_at(self) -> list[Where]:
        """The lines in which it printed an error, a crash or a timeout."""
        return [each.where for each in (self.raised, self.crashed, self.timeout) if each]

    @property
    def own_failure(self) -> list[Where]:
        """The lines that show a failure which does not follow from another's, the first first."""
        ended = [self.ended.where] if self.ended and not self.was_stopped else []
        if self.raised and self.raised.is_own:
            return [self.raised.where, *ended]
        if self.raised or self.timed_out_at or self.stuck_watchdog:
            return []
        return [self.crashed.where, *ended] if self.crashed else ended


@dataclass
class PlacedAttempt:
    """An attempt's failures by rank, and those whose rank is not known."""

    ranks: dict[int, LoggedRank] = field(default_factory=lambda: defaultdict(LoggedRank))
    unplaced: list[Raised | Crashed | Ended] = field(default_factory=list)
    least_size: int = 0
    notes: list[str] = field(default_factory=list)


def place(attempt: Attempt) -> PlacedAttempt:
    """Return an attempt's events by rank, as far as prefixes, pids and exit codes tell it."""
    placed = PlacedAttempt()
    ranks, numbering = placed.ranks, Numbering(attempt)
    for rank, timeout in attempt.timeouts.items():
        ranks[rank].timeout = timeout
    for rank, counts in attempt.counts.items():
        ranks[rank].counts = counts
    for rank, where in () if attempt.timeouts or attempt.raised else attempt.alarms.items():
        ranks[rank].alarm = where
    for rank, where in attempt.cut_timeouts.items():
        if Writer(rank) not in attempt.raised:
            ranks[rank].alarm = where
    for rank, where in attempt.stuck_watchdogs.items():
        ranks[rank].stuck_watchdog = where
    printed: list[tuple[int | None, Raised | Crashed]] = []
    printed += [
        (numbering.rank_of(writer, each.text), _marked_if_after_stop(each, attempt))
        for writer, each in _with_last_errors(attempt).items()
    ]
    printed += [(numbering.rank_of(writer), each) for writer, each in attempt.crashed.items()]
    for number, event in printed:
        if number is not None and isinstance(event, Crashed):
            ranks[number].crashed = event
        elif number is not None and isinstance(event, Raised) and event.is_fatal:
            ranks[number].raised = ranks[number].raised or event
    _place_exits(attempt, placed, numbering)
    for number, event in printed:
        if number is None or (isinstance(event, Raised) and not event.is_fatal):
            _place_by_exit(event, number, placed)
    _place_named(attempt, placed)
    pids = {pid for _, pid in attempt.stopped}.union(e.pid for e in attempt.exits.values() if e.pid)
    placed.least_size = max(max(ranks, default=-1) + 1, numbering.offset + len(pids))
    return placed


def _place_named(attempt: Attempt, placed: PlacedAttempt) -> None:
    """Blame the ranks that error lines name, if nothing else in the log gives a rank's number."""
    named = {n: line for n, line in attempt.named.items() if line in attempt.error_lines}
    if placed.ranks or not named:
        return
    line = next(iter(named.values()))
    raised = Raised(line.text, None, attempt.error_lines[line])
    unplaced = [each for each in placed.unplaced if isinstance(each, Raised)]
    if not all(each.error in (line.error, *VAGUE_NCCL_ERRORS) for each in unplaced):
        return
    raised = next((each for each in unplaced if each.stack), raised)
    for number, each in named.items():
        placed.ranks[number] = LoggedRank(raised, host=each.host)
    placed.notes.append("the ranks' numbers are NCCL's, which counts within one process group")


def _with_last_errors(attempt: Attempt) -> dict[Writer, Raised]:
    """Return the exceptions, with those that may have been caught as fatal if no other end shows.

    Where one does, that is only done for what torch prints behind a rank's tag as the rank ends.
    An error that only tells of a child's failure counts last of all.
    """
    raised = attempt.raised
    if attempt.crashed or any(each.is_fatal and each.is_own for each in raised.values()):
        return raised
    has_end = (
        attempt.timeouts or attempt.endings or any(e.code != 1 for e in attempt.exits.values())
    )
    last = {
        writer: each
        for writer, each in raised.items()
        if each.may_be_fatal and (not has_end or (writer.rank is not None and not each.stack))
    }
    own = {writer: each for writer, each in last.items() if each.kind is not ErrorKind.CHILD_FAILED}
    if own or attempt.exits or attempt.error_lines:
        raised = {w: each for w, each in raised.items() if each.kind is not ErrorKind.CHILD_FAILED}
        last = own
    return raised | {writer: replace(each, is_fatal=True) for writer, each in last.items()}


class Numbering:
    """Turns the labels before lines into ranks, where they are ranks."""

    def __init__(self, attempt: Attempt) -> None:
        exits = attempt.exits.values()
        self.firsts = [each for each in exits if each.launcher]
        self.has_launcher = bool(attempt.stopped or LAUNCHER in attempt.raised) or any(
            each.launcher or each.rank is not None for each in exits
        )
        self.by_pid = {(e.pid, e.code): e.rank for e in exits if e.pid and e.rank is not None}
        self.offset = 0
        """The rank of local rank 0, if the logs are of one node."""
        if len(self.firsts) == 1 and (first := self.firsts[0]).local_rank is not None:
            rank = self.by_pid.get((first.pid, first.code)) or 0
            self.offset = max(0, rank - (first.local_rank or 0))

    def rank_of(self, writer: Writer, message: str = "") -> int | None:
        if writer.rank is not None:
            return writer.rank
        if signed := _SIGNED.match(message):
            return int(signed[1])
        if (local := _LOCAL_RANK.search(writer.prefix)) and len(self.firsts) <= 1:
            return self.offset + int(local[1])
        if label := _LABELLED_RANK.search(writer.prefix):
            return int(label[label.lastindex or 0])
        task = None if self.has_launcher else _TASK.fullmatch(writer.prefix)
        number = int(task[task.lastindex or 0]) if task else MOST_RANKS
        return number if number < MOST_RANKS else None


def _place_exits(attempt: Attempt, placed: PlacedAttempt, numbering: Numbering) -> None:
    ranks, has_printed = placed.ranks, bool(placed.ranks)
    killed = {pid for (_, pid), was_killed in attempt.stopped.items() if was_killed}
    for ended in sorted(attempt.exits.values(), key=lambda each: bool(each.launcher)):
        code = 128 - ended.code if ended.code in _SHELL_SIGNALS else ended.code
        ended, rank = replace(ended, code=code), numbering.by_pid.get((ended.pid, ended.code))
        is_stopped = _was_stopped(ended, attempt, killed)
        if ended.task is not None and numbering.has_launcher:
            if code < 0 and not is_stopped and len(placed.notes) < 2:
                placed.notes.append(
                    f"Slurm's task {ended.task} on {ended.host} ended with signal {-code}"
                )
            continue
        if not ended.launcher:
            rank = ended.rank if ended.task is None else ended.task
        elif rank is not None and (listed := ranks[rank].ended):
            ended = replace(listed, where=ended.where)  # The summary comes later.
        elif has_printed and code in VICTIM_CODES:
            continue  # That is how a rank ends that has printed its error, under its true number.
        elif len(numbering.firsts) == 1 and ended.local_rank not in (None, *ranks):
            rank = ended.local_rank
            placed.notes.append(
                f"the launcher gives only the rank within its node, which is {rank}"
            )
        if rank is not None:
            ranks[rank].ended, ranks[rank].was_stopped = ended, is_stopped
            ranks[rank].host = ended.host
        elif not is_stopped:
            placed.unplaced.append(ended)


def _marked_if_after_stop(raised: Raised, attempt: Attempt) -> Raised:
    """Mark a lost peer or worker as a consequence, if the job had been told to stop."""
    is_loss = raised.has_lost_peer or raised.lost_worker
    is_later = any(where.is_before(raised.where) for where in attempt.stop_requests)
    return replace(raised, follows_stop_request=True) if is_loss and is_later else raised


def _was_stopped(ended: Ended, attempt: Attempt, killed: set[int]) -> bool:
    """Return whether a launcher or a scheduler ended the process, for another's failure."""
    requests = attempt.stop_requests
    if ended.code in STOPPED_CODES:  # Only one that its launcher did not send is the rank's own.
        return not (ended.launcher and ended.code == -signal.SIGTERM and not requests)
    if ended.code > 0:  # A mere cancellation does not count, as it may follow from this exit.
        reasons = (at for e, at in attempt.endings.items() if e.kind is ErrorKind.SCHEDULED_END)
        return any(where.is_before(ended.where) for where in reasons)
    if ended.code != -signal.SIGKILL:
        return False
    is_after_request = any(where.is_before(ended.where) for where in requests)
    return ended.pid in killed or (is_after_request and OUT_OF_MEMORY not in attempt.endings)


def _place_by_exit(event: Raised | Crashed, rank: int | None, placed: PlacedAttempt) -> None:
    """Give a traceback or a crash to the one rank whose exit code fits, if that has no other."""
    code = -event.signal if isinstance(event, Crashed) else 1
    candidates = placed.ranks.values() if rank is None else filter(None, [placed.ranks.get(rank)])
    fitting = [
        each
        for each in candidates
        if each.ended and each.ended.code == code and not (each.raised or each.crashed)
    ]
    if isinstance(event, Crashed):
        if len(fitting) == 1:
            fitting[0].crashed = event
        elif not fitting:
            placed.unplaced.append(event)
    elif len(fitting) == 1:
        fitting[0].raised = event
    elif fitting and not event.is_own:
        for each in fitting:
            each.raised = replace(event, stack=None)
    elif fitting or event.is_fatal:
        placed.unplaced.append(event)
