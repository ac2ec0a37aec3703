"""Turns what logs say into evidence, as the job stood at its first failure."""

import re
import signal
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from hangwatch_coordinator.catalog.errors import ERRORS
from hangwatch_coordinator.catalog.errors.peers import VAGUE_NCCL_ERRORS
from hangwatch_coordinator.catalog.errors.schedulers import OUT_OF_MEMORY
from hangwatch_coordinator.diagnosis.deaths.exceptions import Standing, standing_of
from hangwatch_coordinator.diagnosis.deaths.exit_codes import VICTIM_CODES
from hangwatch_coordinator.diagnosis.deaths.ties import fault_signature
from hangwatch_coordinator.explain.wording import ranks_phrase, size
from hangwatch_coordinator.model.evidence import Exit, OomVerdict, Rank
from hangwatch_coordinator.model.saved import SNAPSHOT_AT, ErrorLine, UnplacedFailure, Watchdog
from hangwatch_coordinator.offline.limits import OTHER_DAY_S
from hangwatch_coordinator.offline.logs.attempts import Attempt
from hangwatch_coordinator.offline.logs.events import (
    DEFAULT_GROUP,
    LAUNCHER,
    Crashed,
    Ended,
    KernelKill,
    Raised,
    Where,
)
from hangwatch_coordinator.offline.logs.launcher_lines import exit_code
from hangwatch_coordinator.offline.logs.lone_errors import error_line
from hangwatch_coordinator.offline.logs.ranks import LoggedRank, PlacedAttempt, place
from hangwatch_coordinator.offline.logs.times import seconds_between
from hangwatch_proto.formats.process_names import DATA_WORKER_NAME

_BEFORE, _FIRST, _LATER = SNAPSHOT_AT - 2, SNAPSHOT_AT - 1, SNAPSHOT_AT
"""The times of exits. A log gives only their order, and the diagnosis compares times."""
_OF_A_JOB = re.compile(r"python|pt_|torchrun|ray::")
"""The names of processes that the kernel may have killed."""


class LoggedJob:
    """Holds the events of one attempt by rank, and the order in which they were logged."""

    def __init__(self, attempt: Attempt, kills: Mapping[int, KernelKill]) -> None:
        placed = place(attempt)
        self.ranks, self.notes = dict(sorted(placed.ranks.items())), placed.notes
        self.number, self.shows_failure = attempt.number, bool(attempt)
        self.awaited = {n for r, e in self.ranks.items() if e.raised for n in e.raised.awaited(r)}
        """The ranks that the timeouts of others name."""
        least_size = max(placed.least_size, max(self.awaited, default=-1) + 1)
        self.least_size = max(least_size, attempt.world_size)
        self.is_size_known = attempt.world_size >= max(1, least_size)
        self.is_abridged = attempt.is_abridged or self._is_excerpt(attempt)
        self.watchdog = _watchdog_of(attempt)
        self.has_gone_on, self.error_lines = attempt.has_gone_on, _error_lines(attempt, placed)
        self._kills, self._attempt = kills, attempt
        self._timed_out_at = _earliest(each.timed_out_at for each in self.ranks.values())
        self._stopping_at = _earliest(attempt.stopping_at.values())
        self.failed = self._failed_in_order()
        """The ranks whose failures stand nearest to the root cause, the earliest first."""
        self.unplaced = self._first_unplaced(placed.unplaced)
        self.ending = next((each for each in ERRORS if each in attempt.endings), None)
        if self.unplaced and self.unplaced.code == -signal.SIGKILL and job_kills(kills):
            self.ending = OUT_OF_MEMORY
            self.notes.append(describe_kill(job_kills(kills)[-1]))
        self._add_notes()
        if self.failed and not (first := self.ranks[self.failed[0]]).host:
            first.host = self._host_of(first.own_failure[0])

    def _is_excerpt(self, attempt: Attempt) -> bool:
        """Return whether it lacks the job's size and its end, and has too few ranks for a whole.

        That is one rank, or a number such as 5 or 7, which hardly any job has.
        """
        is_pair = self.least_size == 2 and any(
            each.is_between_two and each.group in ("", DEFAULT_GROUP)
            for each in attempt.timeouts.values()
        )
        if self.is_size_known or is_pair or attempt.exits or attempt.stopped:
            return False
        return len(self.ranks) == 1 or (self.least_size > 3 and self.least_size % 2 == 1)

    def _host_of(self, failure: Where) -> str:
        """Return the host of the next task that srun saw end, or else the one in the line's prefix.

        srun's does not count if another rank failed before that task ended.
        """
        tasks = (e for e in self._attempt.exits.values() if e.task is not None)
        task = next((each for each in tasks if failure.is_before(each.where)), None)
        others = (at for each in self.ranks.values() for at in each.errors_at if at != failure)
        if task and not any(at.is_before(task.where) for at in others):
            return task.host
        return failure.host

    def _failed_in_order(self) -> list[int]:
        """Return the ranks of the best standing among those that failed before any timeout.

        An exit alone has no standing, since the log may lack the error that came before it.
        """
        failed = [
            number
            for number, each in self.ranks.items()
            if not all(map(self._is_after_timeout, each.own_failure))
        ]
        raised = {n: each for n in failed if (each := self.ranks[n].raised)}
        # A rank that names itself shows that the numbers are the global ones.
        are_global = any(number in each.raised_by for number, each in raised.items())
        standings = {number: Standing.OWN for number in failed if self.ranks[number].crashed}
        for number, each in raised.items():
            is_passed_on = are_global and bool(each.raised_by) and number not in each.raised_by
            standings[number] = standing_of(replace(each.failure(), is_passed_on=is_passed_on))
        first = _earliest(self.ranks[number].own_failure[0] for number in standings)
        telling = (each for n, each in standings.items() if not self._may_follow_from(first, n))
        best = min(telling, default=Standing.OWN)
        failed = [number for number in failed if standings.get(number, best) is best]
        first = _earliest(self.ranks[number].own_failure[0] for number in failed)
        first = self._root_cause_like(first, failed) or first
        return sorted(failed, key=lambda number: self.ranks[number].own_failure[0] != first)

    def _may_follow_from(self, first: Where | None, number: int) -> bool:
        """Return whether a rank's failure may only be a result of an earlier one.

        That holds for an error of NCCL that gives no reason, and for whatever a rank does once a
        launcher is stopping it.
        """
        where, raised = self.ranks[number].own_failure[0], self.ranks[number].raised
        if not (first and first.is_before(where)):
            return False
        is_stopped = self._stopping_at is not None and self._stopping_at.is_before(where)
        return bool(is_stopped or (raised and raised.error in VAGUE_NCCL_ERRORS))

    def _root_cause_like(self, first: Where | None, failed: Sequence[int]) -> Where | None:
        """Return the exit that torchrun saw first, if `first` is one like it in its summary."""
        ranks = (self.ranks[number] for number in failed)
        exits = [e.ended for e in ranks if e.ended and e.own_failure == [e.ended.where]]
        alike = {(each.host, each.code) for each in exits if each.where == first}
        return next((e.where for e in exits if e.is_root_cause and (e.host, e.code) in alike), None)

    def _is_after_timeout(self, where: Where) -> bool:
        return bool(self._timed_out_at and self._timed_out_at.is_before(where))

    def _first_unplaced(self, events: Sequence[Raised | Crashed | Ended]) -> UnplacedFailure | None:
        """Return the failure of a process of unknown rank, if no rank's failure says more.

        A traceback says more than the bare exit code 1 of several ranks.
        """
        explained = any(
            (rank := self.ranks[n]).raised or rank.crashed or (rank.ended and rank.ended.code != 1)
            for n in self.failed
        )
        events = [] if explained else [e for e in events if not self._is_after_timeout(e.where)]
        # What follows the victims' errors is from a wrapper or a helper that they took down.
        lost_at = _earliest(
            e.raised.where for e in self.ranks.values() if e.raised and e.has_lost_peer
        )
        events = [
            e
            for e in events
            if not (isinstance(e, Raised) and lost_at and lost_at.is_before(e.where))
        ]
        if not events or (self.failed and max(map(_weight, events)) < (True, False)):
            return None
        event, self.failed = max(events, key=_weight), []
        self.notes.append(f"it is logged at {event.where}")
        if isinstance(event, Raised):
            waits = event.is_timeout, event.has_lost_peer
            is_failure = event.is_own or event.is_mismatch or any(waits)
            is_launcher = self._attempt.raised.get(LAUNCHER) is event
            host = self._host_of(event.where)
            failure = UnplacedFailure(event.text, 1, event.stack, *waits, host, is_launcher)
            return failure if is_failure else None
        if isinstance(event, Crashed):
            return UnplacedFailure(code=-event.signal, stack=event.stack)
        if event.local_rank is not None:
            self.notes.append(f"it was rank {event.local_rank} within its node")
        return UnplacedFailure(code=event.code)

    def _add_notes(self) -> None:
        if self.failed:
            self.notes.append(
                f"the first failure is logged at {self.ranks[self.failed[0]].own_failure[0]}"
            )
            return
        if self._timed_out_at:
            self.notes.append(f"the first timeout is at {self._timed_out_at}")
        if stuck := [number for number, each in self.ranks.items() if each.stuck_watchdog]:
            self.notes.append(
                f"NCCL's watchdog itself got stuck on {ranks_phrase(stuck)}, as it does when a "
                "CUDA call hangs"
            )
        late = [(n, e.raised) for n, e in self.ranks.items() if e.raised and e.raised.is_own]
        self.notes += [f"afterwards, rank {n} raised {raised.text}" for n, raised in late[:1]]
        lost = [number for number, each in self.ranks.items() if each.has_lost_peer]
        if lost and self._timed_out_at:
            self.notes.append(f"{ranks_phrase(lost)} lost the connection, and did not time out")
        differing = [n for n, each in self.ranks.items() if each.raised and each.raised.is_mismatch]
        if differing:
            self.notes.append(f"torch found on {ranks_phrase(differing)} that the calls differ")
        if self._attempt.is_abridged:
            self.notes.append(
                "Ray left out the lines that other ranks repeated. RAY_DEDUP_LOGS=0 keeps them"
            )

    @property
    def has_only_exit(self) -> bool:
        """Whether all that is known of the first failure is an exit code that a victim has too."""
        first = self.ranks[self.failed[0]] if self.failed else LoggedRank()
        if first.raised or first.crashed or any(e.has_lost_peer for e in self.ranks.values()):
            return False
        is_usual = first.ended is not None and first.ended.code in VICTIM_CODES
        return is_usual and not self._timed_out_at and not self.error_lines

    def other_failures(self) -> tuple[list[int], list[int]]:
        """Return the ranks that may have failed as early as the first, and those alike."""
        as_early, alike = [], []
        first = self.ranks[self.failed[0]] if self.failed else LoggedRank()
        for number in self.failed[1:]:
            other = self.ranks[number]
            if first.raised and other.raised and _are_alike(first.raised, other.raised):
                alike.append(number)
            elif not first.own_failure[0].is_before(other.own_failure[0]):
                as_early.append(number)
        return as_early, alike

    def add_ends(self, ranks: Sequence[Rank]) -> None:
        """Give the ranks their exits, and those that may be the root cause their exceptions."""
        for rank in ranks:
            self._add_end(rank)
        for number in self.failed:
            if raised := self.ranks[number].raised:
                ranks[number].failure = raised.failure(
                    _FIRST if number == self.failed[0] else _LATER
                )

    def _add_end(self, rank: Rank) -> None:
        """Give a rank its exit. Of all but the first to fail, it only tells that they ended."""
        logged = self.ranks.get(rank.rank, LoggedRank())
        raised, crashed, ended = logged.raised, logged.crashed, logged.ended
        if not (raised or crashed or ended or logged.timeout):
            return
        stack = raised.stack if raised else crashed.stack if crashed else None
        if rank.rank != self.failed[0]:
            rank.exit = Exit(rank.process.pid, _LATER, -signal.SIGTERM, stack=stack)
            return
        code = 1 if raised else -crashed.signal if crashed else ended.code if ended else None
        rank.exit = Exit(rank.process.pid, _FIRST, code, stack=stack, stack_is_exact=bool(stack))
        rank.exit = self._with_oom(rank.exit)
        if raised and raised.lost_worker:
            pid, signal_text = raised.lost_worker
            is_oom = pid in self._kills or self.ending is OUT_OF_MEMORY
            code = exit_code(signal_text) or (-signal.SIGKILL if is_oom else None)
            worker = Exit(pid, _BEFORE, code, DATA_WORKER_NAME)
            rank.child_exits = (self._with_oom(worker),) if worker.code else ()

    def _with_oom(self, ended: Exit) -> Exit:
        """Return an exit by SIGKILL with what the logs say about the kernel's OOM killer."""
        if ended.code != -signal.SIGKILL:
            return ended
        others = job_kills(self._kills)
        verdict, proof = OomVerdict.UNREADABLE, "the input does not show who sent the signal"
        if kill := self._kills.get(ended.pid):
            verdict, proof = OomVerdict.CERTAIN, describe_kill(kill)
        elif self.ending is OUT_OF_MEMORY:
            verdict = OomVerdict.LIKELY
            proof = "it ended by SIGKILL, though the report of the OOM kill names no process"
        elif others and not ended.pid:
            verdict = OomVerdict.LIKELY
            proof = f"{describe_kill(others[-1])}. The log does not give the rank's pid"
        elif others:
            proof = f"{describe_kill(others[-1])}. That is not this pid, unless in a container"
        return replace(ended, oom=verdict, oom_proof=proof)

    def is_in_call(self, number: int) -> bool:
        """Return whether the log shows that the rank was waiting for its peers."""
        logged = self.ranks.get(number, LoggedRank())
        has_pending = logged.counts is not None and logged.counts[0] > logged.counts[1]
        is_stuck = logged.stuck_watchdog is not None and self._timed_out_at is None
        has_raised = logged.has_lost_peer or (logged.raised and logged.raised.is_mismatch)
        return bool(logged.timed_out_at or has_raised or has_pending or is_stuck)


def _error_lines(attempt: Attempt, placed: PlacedAttempt) -> list[ErrorLine]:
    """Return the error lines of the job's own day, and the exceptions that tell as much.

    Those are of a GPU or a connection, and explain a failure even if they are not the first one.
    """
    lines = [
        line
        for line, where in attempt.error_lines.items()
        if abs(seconds_between(attempt.time, where.time) or 0) < OTHER_DAY_S
    ]
    hosts = {each.raised.where: each.host for each in placed.ranks.values() if each.raised}
    raised = [
        (error_line(each.text, each.where, each.error, hosts.get(each.where)), each)
        for each in attempt.raised.values()
        if each.may_be_fatal and (each.error.triggers or (each.error.cause and not each.is_own))
    ]
    lines += [line for line, _ in raised]
    if not any(line.host for line in lines) and not any(hosts.values()):
        at = attempt.error_lines | {line: each.where for line, each in raised}
        lines = [replace(line, host=at[line].host) for line in lines]
    return [
        replace(line, peer=f"{line.peer} ({name})")
        if (name := attempt.hosts.get(line.peer))
        else line
        for line in dict.fromkeys(lines)
    ]


def _watchdog_of(attempt: Attempt) -> Watchdog | None:
    timeouts = attempt.timeouts.values()
    if not timeouts:
        return None
    places = defaultdict(set)
    for each in timeouts:
        places[each.group].add(each.rank_in_group or 0)
    return Watchdog(
        names_calls=all(each.sequence is not None for each in timeouts),
        # A gap in the ranks within a group is a member that did not time out on it.
        may_have_bystanders=all(
            group not in ("", DEFAULT_GROUP) and max(seen) < len(seen)
            for group, seen in places.items()
        ),
        has_several_groups=len(attempt.timed_out_groups) > 1,
        dump_file=attempt.dump_file,
    )


def describe_kill(kill: KernelKill) -> str:
    limit = "its cgroup's limit" if kill.is_of_cgroup else "the host's memory"
    return (
        f"the kernel's log at {kill.where} shows an OOM kill of {kill.name} (pid {kill.pid}), "
        f"which held {size(kill.resident_bytes)} when {limit} ran out"
    )


def job_kills(kills: Mapping[int, KernelKill]) -> list[KernelKill]:
    """Return the OOM kills of processes that, by their names, may be the job's."""
    return [kill for kill in kills.values() if _OF_A_JOB.match(kill.name)]


def _earliest(lines: Iterable[Where | None]) -> Where | None:
    first = None
    for where in lines:
        if where and (first is None or where.is_before(first)):
            first = where
    return first


def _weight(event: Raised | Crashed | Ended) -> tuple[bool, bool]:
    """Return a sort key for how much an event says about the cause of a failure."""
    if isinstance(event, Ended):
        return event.code not in VICTIM_CODES, False
    return isinstance(event, Crashed) or event.is_own, True


def _are_alike(one: Raised, other: Raised) -> bool:
    return fault_signature(one.text, one.stack) == fault_signature(other.text, other.stack)
