"""Works out which rank failed first, and how."""

import signal
from collections.abc import Sequence

from hangwatch_coordinator.catalog.errors import kind_of_exception
from hangwatch_coordinator.catalog.kernel import DATA_WORKER_NAME
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.diagnosis.deaths import limits
from hangwatch_coordinator.model.collectives import MadeCall
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.evidence import NEVER, Exit, Failure, Job, Node, OomVerdict, Rank
from hangwatch_coordinator.model.findings import Crash, Culprit, Death, EarlyExit, UncaughtException
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind, Wait

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LOST_CONNECTION = (ErrorKind.LOST_PEER, ErrorKind.OTHER_LOST_CONNECTION)


def exit_of(rank: Rank) -> Exit:
    """Return the exit of a rank that is known to have ended."""
    assert rank.exit is not None
    return rank.exit


def failed_in_order(job: Job, ended: Sequence[Rank]) -> list[Rank]:
    """Return the ranks that failed, with the likeliest cause of the others' failures first."""
    gone = [rank for rank in ended if rank.exit]
    failed = [rank for rank in gone if exit_of(rank).code or rank.uncaught]
    # An unknown status is a failure only if what followed shows that something failed.
    unknown = [rank for rank in gone if exit_of(rank).code is None and not rank.uncaught]
    if failed:
        first_at = min(exit_of(rank).at for rank in failed)
        failed += [r for r in unknown if first_at - limits.KNOCK_ON_S < exit_of(r).at < first_at]
    elif any(node.launcher_exit_code for node in job.nodes):
        failed += unknown
    earliest = min((exit_of(rank).at for rank in failed), default=NEVER)

    def order(rank: Rank) -> tuple[bool, bool, float, int, int]:
        """Sort by the first sign of failure: a rank that has raised is slow to exit."""
        ending, raised = exit_of(rank), rank.uncaught
        signs = [crash.at for crash in worker_crashes(rank)] + ([raised.at] if raised else [])
        was_stopped = ending.code == -signal.SIGTERM and ending.at > earliest and not signs
        first_sign_at = min([ending.at, *signs])
        return was_stopped, _lost_a_peer(raised), first_sign_at, _stage(ending), rank.process.pid

    return sorted(failed, key=order)


def _stage(ending: Exit) -> int:
    """Return the usual place of an exit among others that were seen at the same moment.

    A crash comes first, then the errors of its peers, and then the launcher stops the rest.
    """
    code = ending.code or 0
    return 2 if -code in STOP_SIGNALS else int(code > 0)


def describe_first_failure(
    job: Job, failed: Sequence[Rank], ended: Sequence[Rank], node: Node | None
) -> Death:
    """Return the death that began with the first of the failed ranks, or shortly before it."""
    first = failed[0]
    if earlier := _early_exit(job, first, ended) or _exception_of_exiting_rank(job, first):
        return earlier
    crashes, own = worker_crashes(first), exit_of(first)
    if first.uncaught and not crashes:
        return _uncaught_exception(first, first.uncaught, own.at)
    dead = crashes[0] if crashes else own
    is_signal = dead.code is not None and dead.code < 0
    as_early = [] if is_signal or dead.code is None else _exited_simultaneously(dead, failed[1:])
    return Crash(
        kind=Kind.DEATH,
        cause=Cause.SIGNAL if is_signal else Cause.EXIT,
        confidence=Confidence.UNDECIDED if as_early else _confidence_in(dead),
        culprits=(
            Culprit(first, dead.pid, user_frame_of(dead.stack or own.stack)),
            *map(_culprit_at_last_stack, as_early),
        ),
        since=dead.at,
        exit=dead,
        is_worker=bool(crashes),
        memory=node.memory if node else None,
        peer_calls=_last_calls_of_peers(job, first) if is_in_collective(dead) else (),
    )


def worker_crashes(rank: Rank) -> list[Exit]:
    """Return the exits of the DataLoader workers that took the rank down.

    They also count if its launcher stopped the rank before it could fail.
    """
    ending = exit_of(rank)
    if ending.code not in (1, -signal.SIGTERM):
        return []
    return [
        child
        for child in rank.child_exits
        if ending.at - limits.KNOCK_ON_S < child.at < ending.at
        and (child.name == DATA_WORKER_NAME or has_mark(child.stack, Mark.DATA_WORKER))
    ]


def is_in_collective(dead: Exit) -> bool:
    """Return whether a process aborted inside a collective, as gloo's do on unequal sizes."""
    is_inside = meaning_of(dead.stack).wait in (Wait.COLLECTIVE, Wait.BACKWARD)
    return dead.code == -signal.SIGABRT and dead.stack_is_exact and is_inside


def _last_calls_of_peers(job: Job, dead: Rank) -> list[MadeCall]:
    """Return the last recorded calls of the other ranks, the most common first."""
    found: dict[tuple[object, ...], MadeCall] = {}
    for rank in job.ranks:
        if rank is not dead and (record := rank.record) and len(record.history):
            call = record.history[record.unfinished[0] if record.unfinished else -1]
            key = call.operation, call.elements, call.dtype, call.place
            found.setdefault(key, MadeCall(call, [])).ranks.append(rank.rank)
    return sorted(found.values(), key=lambda made: -len(made.ranks))


def _confidence_in(dead: Exit) -> Confidence:
    """Return how sure it is that this exit was the first failure, and of its kind.

    Code 1 is also how a rank ends that has lost a peer. SIGKILL may be the OOM killer's. The rank
    that aborts on a mismatch need not be the one that made it.
    """
    may_be_oom = dead.code == -signal.SIGKILL and dead.oom is not OomVerdict.NO
    return (
        Confidence.LIKELY
        if dead.code in (None, 1) or may_be_oom or is_in_collective(dead)
        else Confidence.CERTAIN
    )


def _exited_simultaneously(dead: Exit, others: Sequence[Rank]) -> list[Rank]:
    return [
        rank
        for rank in others
        if exit_of(rank).code == dead.code
        and abs(exit_of(rank).at - dead.at) < limits.SIMULTANEOUS_S
    ]


def _lost_a_peer(failure: Failure | None) -> bool:
    return failure is not None and kind_of_exception(failure.text) in _LOST_CONNECTION


def _culprit_at_last_stack(rank: Rank) -> Culprit:
    return Culprit(rank, rank.process.pid, user_frame_of(exit_of(rank).stack))


def _exception_of_exiting_rank(job: Job, first: Rank) -> Death | None:
    """Return another rank's own exception, if the first to exit had only lost a peer.

    A teardown can cut off the peers long before the rank that raised is gone.
    """
    if not _lost_a_peer(first.failure):
        return None
    raised = [(r.uncaught, r) for r in job.ranks if r.uncaught and not _lost_a_peer(r.uncaught)]
    if not raised:
        return None
    failure, rank = min(raised, key=lambda each: each[0].at)
    return _uncaught_exception(rank, failure, exit_of(first).at)


def _uncaught_exception(rank: Rank, failure: Failure, at: float) -> Death:
    return UncaughtException(
        kind=Kind.DEATH,
        cause=Cause.EXIT,
        confidence=Confidence.CERTAIN,
        culprits=(Culprit(rank, rank.process.pid, user_frame_of(failure.stack)),),
        since=at,
        failure=failure,
    )


def _early_exit(job: Job, first: Rank, ended: Sequence[Rank]) -> Death | None:
    """Return the clean exit of some ranks, if their peers then failed for want of them."""
    ending = exit_of(first)
    at = ending.at
    leavers = [
        rank
        for rank in ended
        if rank.exit
        and rank.exit.code == 0
        and at - limits.KNOCK_ON_S < rank.exit.at < at + limits.SETTLE_S
    ]
    if not leavers or ending.code not in (1, -signal.SIGABRT):
        return None
    was_waiting = (
        meaning_of(ending.stack).wait in (Wait.COLLECTIVE, Wait.BACKWARD)
        and ending.stack_at > at - limits.RECENT_STACK_S
    )
    have_just_left = all(exit_of(rank).at > at - limits.JUST_LEFT_S for rank in leavers)
    are_few = len(leavers) * 2 < job.world_size + have_just_left
    if not (_lost_a_peer(first.failure) if first.failure else was_waiting or are_few):
        return None
    return EarlyExit(
        kind=Kind.DEATH,
        cause=Cause.EXIT,
        confidence=Confidence.LIKELY,
        culprits=tuple(map(_culprit_at_last_stack, leavers)),
        since=min(at, *(exit_of(rank).at for rank in leavers)),
        first_failed=first,
    )
