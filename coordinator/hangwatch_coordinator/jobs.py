"""Puts the parts that agents report together into jobs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from hashlib import sha256

from hangwatch_coordinator.decoding import Refused
from hangwatch_coordinator.evidence import NEVER, Job, Part, Rank
from hangwatch_coordinator.history import History
from hangwatch_coordinator.intake import Intake, Told
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb

_MOST_TWINS = 4

Identity = tuple[str, int]
"""What the agent calls the job's identity, and its world size."""


@dataclass(eq=False)
class Stream:
    """One agent's connection."""

    intake: Intake
    send: Callable[[pb.Command], None]
    parts: dict[str, "LivePart"] = field(default_factory=dict)
    interval_s: float = 1.0
    allows_native: bool = False
    allows_kill: bool = False
    answered_dump: int = 0
    is_open: bool = True
    was_told_of_excess: bool = False


@dataclass(eq=False)
class LivePart:
    key: str
    job: "LiveJob"
    stream: Stream
    part: Part
    ranks: list[Rank]
    history: History = field(default_factory=History)

    @property
    def has_ended(self) -> bool:
        return all(rank.exit for rank in self.ranks)

    def fall_silent(self) -> None:
        self.part = replace(self.part, silent=True)
        self.ranks = [rank if rank.exit else replace(rank, silent=True) for rank in self.ranks]


@dataclass(eq=False)
class LiveJob:
    id: str
    name: str
    identity: Identity
    known_since: float
    attempt: int = 0
    master_names: set[str] = field(default_factory=set)
    parts: list[LivePart] = field(default_factory=list)
    uids: dict[int, str] = field(default_factory=dict)
    """By rank number."""
    started_at: float = NEVER
    failed_at: float = -NEVER
    alive_at: float = NEVER

    def evidence(self, deaths_after: float) -> Job:
        """Two agents may report one rank, as when one takes over from another."""
        chosen: dict[int, Rank] = {}
        has_twins = has_duplicates = False
        for live in self.parts:
            for rank in live.ranks:
                other = chosen.setdefault(rank.rank, rank)
                if other is not rank:
                    has_twins = True
                    has_duplicates |= other.uid != rank.uid and not (other.silent or other.exit)
                    chosen[rank.rank] = max(other, rank, key=_merit)
        parts = [
            live.part
            for live in self.parts
            if not has_twins or any(chosen[rank.rank] is rank for rank in live.ranks)
        ]
        return Job(
            self.id,
            self.name,
            self.identity[1],
            list(chosen.values()),
            parts,
            self.attempt,
            self.known_since,
            deaths_after,
            has_duplicates,
        )


def _merit(rank: Rank) -> tuple[bool, ...]:
    has_stack = rank.process.threads[0].stack is not None
    return rank.exit is not None, not rank.silent, has_stack, bool(rank.collectives or rank.failure)


class Registry:
    def __init__(self) -> None:
        self.jobs: dict[LiveJob, None] = {}
        """In the order in which they were first seen."""
        self._by_identity: dict[Identity, list[LiveJob]] = defaultdict(list)

    def take(self, stream: Stream, heartbeat: pb.Heartbeat, now: float) -> None:
        """Raises Refused before it changes any job."""
        told = _without_excess(stream, stream.intake.read(heartbeat, now))
        if len(self.jobs) + len(told) > limits.JOBS:
            identities = {_identity(each.message) for each in told.values()}
            new = sum(identity not in self._by_identity for identity in identities)
            if (new and len(self.jobs) + new > limits.JOBS) or len(self.jobs) > 2 * limits.JOBS:
                raise Refused(f"a new job is over the limit of {limits.JOBS} on one coordinator")
        for key, live in list(stream.parts.items()):
            if key not in told or _identity(told[key].message) != live.job.identity:
                self._withdraw(stream.parts.pop(key))
        for key, (message, part, ranks) in told.items():
            known = stream.parts.get(key)
            if known is None or known.job not in self.jobs:
                known = stream.parts[key] = self._place(key, stream, message, part, ranks)
            _update(known, part, ranks)

    def forget(self, job: LiveJob) -> None:
        del self.jobs[job]
        self._by_identity[job.identity].remove(job)
        if not self._by_identity[job.identity]:
            del self._by_identity[job.identity]

    def _withdraw(self, live: LivePart) -> None:
        """The agent has finished telling of it, or was wrong to take its processes for ranks."""
        if not live.has_ended and live in live.job.parts:
            live.job.parts.remove(live)
            live.job.uids = {rank.rank: rank.uid for p in live.job.parts for rank in p.ranks}

    def _place(
        self, key: str, stream: Stream, message: pb.JobPart, part: Part, ranks: list[Rank]
    ) -> LivePart:
        identity, names = _identity(message), {name[:64] for name in message.master_names}
        started_at = min(rank.process.started_at for rank in ranks)
        alike = self._by_identity[identity]
        job = next((j for j in alike if any(j.uids.get(r.rank) == r.uid for r in ranks)), None)
        if job is not None:  # The same processes: an agent has reconnected, or there are two.
            for live in job.parts:
                if (live.key, live.part.node) == (key, part.node) and live.stream is not stream:
                    live.stream.parts.pop(key, None)
                    live.stream = stream
                    return live
            _drop_old_twins(job, part)
        else:
            open_jobs = [j for j in alike if _has_room(j, names, ranks, started_at, part.heard_at)]
            job = min(open_jobs, key=lambda j: abs(j.started_at - started_at), default=None)
        if job is None:
            job_id = sha256(repr((identity, ranks[0].uid, started_at)).encode()).hexdigest()[:8]
            job = LiveJob(
                job_id, message.name[:100], identity, part.heard_at, started_at=started_at
            )
            self.jobs[job] = None
            alike.append(job)
        job.attempt = max(job.attempt, message.attempt)
        if len(job.master_names) < 1024:
            job.master_names |= names
        job.parts.append(LivePart(key, job, stream, part, ranks))
        return job.parts[-1]


def _without_excess(stream: Stream, told: dict[str, Told]) -> dict[str, Told]:
    """A job costs by the size it claims. Any user can claim one, so the node's others go on."""
    total = sum(each.message.world_size for each in told.values())
    if total <= limits.WORLD_SIZES_PER_AGENT:
        return told
    if not stream.was_told_of_excess:
        stream.was_told_of_excess = True
        notice = (
            f"the world sizes of this node's jobs add up to {total}, which is over the limit of "
            f"{limits.WORLD_SIZES_PER_AGENT}. The largest are not watched."
        )
        stream.send(pb.Command(notice=notice))
    keys = sorted(told, key=lambda key: (told[key].message.world_size, key not in stream.parts))
    while total > limits.WORLD_SIZES_PER_AGENT:
        total -= told.pop(keys.pop()).message.world_size
    return told


def _drop_old_twins(job: LiveJob, part: Part) -> None:
    """An agent that keeps restarting reports the same ranks under a new key each time."""
    left = [
        live
        for live in job.parts
        if live.part.ranks == part.ranks
        and not (live.stream.is_open and live.stream.parts.get(live.key) is live)
    ]
    for live in left[:-_MOST_TWINS]:
        job.parts.remove(live)


def _identity(message: pb.JobPart) -> Identity:
    return message.identity[:64], message.world_size


def _has_room(
    job: LiveJob, names: set[str], ranks: list[Rank], started_at: float, now: float
) -> bool:
    """A number that is taken, or a start after the job's end, belongs to another attempt."""
    if job.master_names.isdisjoint(names) or any(rank.rank in job.uids for rank in ranks):
        return False
    return started_at < job.failed_at and (
        started_at < job.alive_at or any(_is_live(live, now) for live in job.parts)
    )


def _is_live(live: LivePart, now: float) -> bool:
    return not live.has_ended and live.stream.is_open and not is_overdue(live, now)


def is_overdue(live: LivePart, now: float) -> bool:
    return now - live.part.heard_at > max(5.0, 3 * live.stream.interval_s)


def _update(live: LivePart, part: Part, ranks: list[Rank]) -> None:
    job = live.job
    live.part, live.ranks = part, ranks
    for rank in ranks:
        job.uids[rank.rank] = rank.uid
        if rank.exit is None:
            job.alive_at = part.heard_at
        elif rank.exit.code:
            job.failed_at = min(job.failed_at, rank.exit.at)
