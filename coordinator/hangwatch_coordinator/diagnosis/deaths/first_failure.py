"""Which rank failed first, and how."""

import signal
from collections.abc import Sequence

from hangwatch_coordinator.catalog.errors import PEER_ERROR
from hangwatch_coordinator.catalog.kernel import DATA_WORKER_NAME
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.model.collectives import MadeCall
from hangwatch_coordinator.model.evidence import NEVER, Exit, Failure, Job, Node, OomVerdict, Rank
from hangwatch_coordinator.model.findings import Crash, Culprit, Death, EarlyExit, UncaughtException
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind, Wait

SETTLE_S = 1.0
"""Time for the other nodes to tell of a failure that came earlier."""
KNOCK_ON_S = 30.0
"""One failure may bring on another for this long."""
_TOO_CLOSE_S = 0.02
"""Exits that are closer together than this cannot be put in order."""
_RECENT_STACK_S = 3.0
_JUST_LEFT_S = 2.0


def exit_of(rank: Rank) -> Exit:
    assert rank.exit is not None
    return rank.exit


def failed_in_order(job: Job, ended: Sequence[Rank]) -> list[Rank]:
    gone = [rank for rank in ended if rank.exit]
    failed = [rank for rank in gone if exit_of(rank).code or rank.uncaught]
    # An unknown status is a failure only if what followed shows that something failed.
    unknown = [rank for rank in gone if exit_of(rank).code is None and not rank.uncaught]
    if failed:
        first_at = min(exit_of(rank).at for rank in failed)
        failed += [r for r in unknown if first_at - KNOCK_ON_S < exit_of(r).at < first_at]
    elif any(node.launcher_exit_code for node in job.nodes):
        failed += unknown
    earliest = min((exit_of(rank).at for rank in failed), default=NEVER)

    def order(rank: Rank) -> tuple[bool, bool, float, int]:
        """A rank that has raised is slow to exit, and may be overtaken by those it took down."""
        ending, raised = exit_of(rank), rank.uncaught
        signs = [crash.at for crash in worker_crashes(rank)] + ([raised.at] if raised else [])
        was_stopped = ending.code == -signal.SIGTERM and ending.at > earliest and not signs
        return was_stopped, _lost_a_peer(raised), min([ending.at, *signs]), rank.process.pid

    return sorted(failed, key=order)


def describe_first(
    job: Job, failed: Sequence[Rank], ended: Sequence[Rank], node: Node | None
) -> Death:
    first = failed[0]
    if earlier := _left_early(job, first, ended) or _still_exiting(job, first):
        return earlier
    crashes, own = worker_crashes(first), exit_of(first)
    if first.uncaught and not crashes:
        return _exception(first, first.uncaught, own.at)
    dead = crashes[0] if crashes else own
    is_signal = dead.code is not None and dead.code < 0
    rivals = [] if is_signal or dead.code is None else _as_early(dead, failed[1:])
    return Crash(
        kind=Kind.DEATH,
        cause=Cause.SIGNAL if is_signal else Cause.EXIT,
        confidence=Confidence.UNDECIDED if rivals else _confidence_in(dead),
        culprits=(
            Culprit(first, dead.pid, user_frame_of(dead.stack or own.stack)),
            *map(_last_seen, rivals),
        ),
        since=dead.at,
        exit=dead,
        is_worker=bool(crashes),
        memory=node.memory if node else None,
        peer_calls=_last_calls(job, first) if is_in_collective(dead) else (),
    )


def worker_crashes(rank: Rank) -> list[Exit]:
    """Those that took the rank down, or would have, had its launcher not stopped it first."""
    ending = exit_of(rank)
    if ending.code not in (1, -signal.SIGTERM):
        return []
    return [
        child
        for child in rank.child_exits
        if ending.at - KNOCK_ON_S < child.at < ending.at
        and (child.name == DATA_WORKER_NAME or has_mark(child.stack, Mark.DATA_WORKER))
    ]


def is_in_collective(dead: Exit) -> bool:
    """Whether it aborted inside one, as gloo does when the sizes do not match."""
    is_inside = meaning_of(dead.stack).wait in (Wait.COLLECTIVE, Wait.BACKWARD)
    return dead.code == -signal.SIGABRT and dead.stack_is_exact and is_inside


def _last_calls(job: Job, dead: Rank) -> list[MadeCall]:
    found: dict[tuple[object, ...], MadeCall] = {}
    for rank in job.ranks:
        if rank is not dead and (record := rank.record) and len(record.history):
            call = record.history[record.unfinished[0] if record.unfinished else -1]
            key = call.operation, call.elements, call.dtype, call.place
            found.setdefault(key, MadeCall(call, [])).ranks.append(rank.rank)
    return sorted(found.values(), key=lambda made: -len(made.ranks))


def _confidence_in(dead: Exit) -> Confidence:
    """Code 1 is also how a rank ends that has lost a peer, SIGKILL may be the OOM killer's, and
    the rank that aborts on a mismatch need not be the one that made it.
    """
    may_be_oom = dead.code == -signal.SIGKILL and dead.oom is not OomVerdict.NO
    return (
        Confidence.LIKELY
        if dead.code in (None, 1) or may_be_oom or is_in_collective(dead)
        else Confidence.CERTAIN
    )


def _as_early(dead: Exit, others: Sequence[Rank]) -> list[Rank]:
    return [
        rank
        for rank in others
        if exit_of(rank).code == dead.code and abs(exit_of(rank).at - dead.at) < _TOO_CLOSE_S
    ]


def _lost_a_peer(failure: Failure | None) -> bool:
    return failure is not None and bool(PEER_ERROR.search(failure.text))


def _last_seen(rank: Rank) -> Culprit:
    return Culprit(rank, rank.process.pid, user_frame_of(exit_of(rank).stack))


def _still_exiting(job: Job, first: Rank) -> Death | None:
    """A teardown can cut off the peers long before the rank that raised is gone."""
    if not _lost_a_peer(first.failure):
        return None
    raised = [(r.uncaught, r) for r in job.ranks if r.uncaught and not _lost_a_peer(r.uncaught)]
    if not raised:
        return None
    failure, rank = min(raised, key=lambda each: each[0].at)
    return _exception(rank, failure, exit_of(first).at)


def _exception(rank: Rank, failure: Failure, at: float) -> Death:
    return UncaughtException(
        kind=Kind.DEATH,
        cause=Cause.EXIT,
        confidence=Confidence.CERTAIN,
        culprits=(Culprit(rank, rank.process.pid, user_frame_of(failure.stack)),),
        since=at,
        failure=failure,
    )


def _left_early(job: Job, first: Rank, ended: Sequence[Rank]) -> Death | None:
    """A clean exit is the first failure if its peers then lose their connection to it."""
    ending = exit_of(first)
    at = ending.at
    leavers = [
        rank
        for rank in ended
        if rank.exit and rank.exit.code == 0 and at - KNOCK_ON_S < rank.exit.at < at + SETTLE_S
    ]
    if not leavers or ending.code not in (1, -signal.SIGABRT):
        return None
    was_waiting = (
        meaning_of(ending.stack).wait in (Wait.COLLECTIVE, Wait.BACKWARD)
        and ending.stack_at > at - _RECENT_STACK_S
    )
    have_just_left = all(exit_of(rank).at > at - _JUST_LEFT_S for rank in leavers)
    are_few = len(leavers) * 2 < job.world_size + have_just_left
    if not (_lost_a_peer(first.failure) if first.failure else was_waiting or are_few):
        return None
    return EarlyExit(
        kind=Kind.DEATH,
        cause=Cause.EXIT,
        confidence=Confidence.LIKELY,
        culprits=tuple(map(_last_seen, leavers)),
        since=min(at, *(exit_of(rank).at for rank in leavers)),
        first_failed=first,
    )
