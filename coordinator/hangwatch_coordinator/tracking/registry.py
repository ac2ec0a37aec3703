"""Puts together into jobs what the agents of their nodes report."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from hashlib import sha256

from hangwatch_coordinator.ingest.decoding import HeartbeatRefused
from hangwatch_coordinator.ingest.reader import HeartbeatReader, ReportedNode
from hangwatch_coordinator.model.evidence import NEVER, Job, Node, Rank
from hangwatch_coordinator.tracking.history import History
from hangwatch_coordinator.tracking.launches import Launch, Launches
from hangwatch_coordinator.tracking.pace.meter import PaceMeter
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb

_MOST_TWINS = 4
"""At most this many reports of the same ranks are kept from agents that have gone."""
_MOST_MASTER_NAMES = 1024

Identity = tuple[str, int]
"""What the agent calls the job's identity, and its world size."""


@dataclass(eq=False)
class AgentStream:
    """One agent's connection."""

    reader: HeartbeatReader
    send: Callable[[pb.Command], None]
    nodes: dict[str, "LiveNode"] = field(default_factory=dict)
    interval_s: float = 1.0
    allows_native: bool = False
    allows_kill: bool = False
    answered_dump: int = 0
    is_open: bool = True
    was_told_of_excess: bool = False


@dataclass(eq=False)
class LiveNode:
    """One job's ranks on one node, as its agent last reported them."""

    key: str
    job: "LiveJob"
    stream: AgentStream
    node: Node
    ranks: list[Rank]
    history: History = field(default_factory=History)

    @property
    def has_ended(self) -> bool:
        return self.ranks[0].exit is not None and all(rank.exit for rank in self.ranks)

    def fall_silent(self) -> None:
        self.node = replace(self.node, silent=True, unheard_s=self.stream.interval_s - 1)
        self.ranks = [rank if rank.exit else replace(rank, silent=True) for rank in self.ranks]


@dataclass(eq=False)
class LiveJob:
    """One attempt of one job, over all of its nodes."""

    id: str
    name: str
    identity: Identity
    known_since: float
    launch: Launch
    attempt: int = 0
    master_names: set[str] = field(default_factory=set)
    nodes: list[LiveNode] = field(default_factory=list)
    uids: dict[int, str] = field(default_factory=dict)
    """By rank number."""
    started_at: float = NEVER
    failed_at: float = -NEVER
    alive_at: float = NEVER
    pace: PaceMeter = field(init=False)

    def __post_init__(self) -> None:
        self.pace = PaceMeter(self.started_at)

    def evidence(self, deaths_after: float, resumed_at: float) -> Job:
        """Return the job's evidence, with the fullest report of a rank that two agents report."""
        chosen: dict[int, Rank] = {}
        has_twins = has_duplicates = False
        for live in self.nodes:
            for rank in live.ranks:
                other = chosen.setdefault(rank.rank, rank)
                if other is not rank:
                    has_twins = True
                    has_duplicates |= other.uid != rank.uid and not (other.silent or other.exit)
                    chosen[rank.rank] = max(other, rank, key=_merit)
        nodes = [
            live.node
            for live in self.nodes
            if not has_twins or any(chosen[rank.rank] is rank for rank in live.ranks)
        ]
        return Job(
            self.id,
            self.name,
            self.identity[1],
            list(chosen.values()),
            nodes,
            self.attempt,
            self.known_since,
            deaths_after,
            resumed_at,
            has_duplicates,
            timing=self.pace.timing,
        )


def _merit(rank: Rank) -> tuple[bool, ...]:
    has_stack = rank.process.main_thread.stack is not None
    return (
        rank.exit is not None,
        not rank.silent,
        has_stack,
        bool(rank.has_probe or rank.failure),
    )


class Registry:
    """All live jobs. It decides which job each reported node belongs to."""

    def __init__(self) -> None:
        self.jobs: dict[LiveJob, None] = {}
        """In the order in which they were first seen."""
        self._by_identity: dict[Identity, list[LiveJob]] = defaultdict(list)
        self._launches = Launches()

    def take(self, stream: AgentStream, heartbeat: pb.Heartbeat, now: float) -> None:
        """Put a heartbeat's ranks into their jobs, or raise HeartbeatRefused and change none."""
        reported = _without_excess(stream, stream.reader.read(heartbeat, now))
        if len(self.jobs) + len(reported) > limits.JOBS:
            identities = {_identity(each.message) for each in reported.values()}
            new = sum(identity not in self._by_identity for identity in identities)
            if (new and len(self.jobs) + new > limits.JOBS) or len(self.jobs) > 2 * limits.JOBS:
                raise HeartbeatRefused(
                    f"a new job is over the limit of {limits.JOBS} on one coordinator"
                )
        for key, live in list(stream.nodes.items()):
            if key not in reported or _identity(reported[key].message) != live.job.identity:
                self._withdraw(stream.nodes.pop(key))
        for key, (message, node, ranks) in reported.items():
            known = stream.nodes.get(key)
            if known is None or known.job not in self.jobs:
                known = stream.nodes[key] = self._place(key, stream, message, node, ranks)
            _update(known, node, ranks)
        for timing in heartbeat.timings[: len(reported)]:
            if known := stream.nodes.get(timing.part):
                known.job.pace.take(stream.reader.timing(timing, known.node), now)

    def forget(self, job: LiveJob) -> None:
        del self.jobs[job]
        self._by_identity[job.identity].remove(job)
        if not self._by_identity[job.identity]:
            del self._by_identity[job.identity]

    def _withdraw(self, live: LiveNode) -> None:
        """Take a node that its agent no longer lists out of its job, unless its ranks ended."""
        if not live.has_ended and live in live.job.nodes:
            live.job.nodes.remove(live)
            live.job.uids = {rank.rank: rank.uid for p in live.job.nodes for rank in p.ranks}

    def _place(
        self, key: str, stream: AgentStream, message: pb.JobPart, node: Node, ranks: list[Rank]
    ) -> LiveNode:
        identity, names = _identity(message), {name[:64] for name in message.master_names}
        started_at = min(rank.process.started_at for rank in ranks)
        alike = self._by_identity[identity]
        job = next((j for j in alike if any(j.uids.get(r.rank) == r.uid for r in ranks)), None)
        if job is not None:  # The same processes: an agent has reconnected, or there are two.
            for live in job.nodes:
                if (live.key, live.node.name) == (key, node.name) and live.stream is not stream:
                    live.stream.nodes.pop(key, None)
                    live.stream = stream
                    return live
            _drop_old_twins(job, node)
        else:
            open_jobs = [j for j in alike if _has_room(j, names, ranks, started_at, node.heard_at)]
            job = min(open_jobs, key=lambda j: abs(j.started_at - started_at), default=None)
        launcher = message.launcher.id[:64] or _digest(ranks[0].uid)
        launch = self._launches.join(launcher, job.launch if job else None)
        if job is None:
            job_id = _digest(identity, ranks[0].uid, started_at)[:8]
            job = LiveJob(
                job_id, message.name[:100], identity, node.heard_at, launch, started_at=started_at
            )
            self.jobs[job] = None
            alike.append(job)
        job.launch, job.attempt = launch, max(job.attempt, message.attempt)
        if len(job.master_names) < _MOST_MASTER_NAMES:
            job.master_names |= names
        job.nodes.append(LiveNode(key, job, stream, node, ranks))
        return job.nodes[-1]


def _without_excess(
    stream: AgentStream, reported: dict[str, ReportedNode]
) -> dict[str, ReportedNode]:
    """Return the node's jobs without the largest, if their world sizes add up to too much.

    A job costs by the size that it claims. Any user can claim one, so the others are still watched.
    """
    total = sum(each.message.world_size for each in reported.values())
    if total <= limits.WORLD_SIZES_PER_AGENT:
        return reported
    if not stream.was_told_of_excess:
        stream.was_told_of_excess = True
        notice = (
            f"the world sizes of this node's jobs add up to {total}, which is over the limit of "
            f"{limits.WORLD_SIZES_PER_AGENT}. The largest are not watched."
        )
        stream.send(pb.Command(notice=notice))
    keys = sorted(
        reported, key=lambda key: (reported[key].message.world_size, key not in stream.nodes)
    )
    while total > limits.WORLD_SIZES_PER_AGENT:
        total -= reported.pop(keys.pop()).message.world_size
    return reported


def _drop_old_twins(job: LiveJob, node: Node) -> None:
    """Drop the oldest reports of these ranks, which an agent that keeps restarting leaves."""
    left = [
        live
        for live in job.nodes
        if live.node.ranks == node.ranks
        and not (live.stream.is_open and live.stream.nodes.get(live.key) is live)
    ]
    for live in left[:-_MOST_TWINS]:
        job.nodes.remove(live)


def _digest(*values: object) -> str:
    return sha256(repr(values).encode()).hexdigest()[:16]


def _identity(message: pb.JobPart) -> Identity:
    return message.identity[:64], message.world_size


def _has_room(
    job: LiveJob, names: set[str], ranks: list[Rank], started_at: float, now: float
) -> bool:
    """Return whether these ranks can belong to the job, and not to another attempt of it.

    A rank number that is taken, or a start after the job's end, means another attempt.
    """
    if job.master_names.isdisjoint(names) or any(rank.rank in job.uids for rank in ranks):
        return False
    return started_at < job.failed_at and (
        started_at < job.alive_at or any(_is_live(live, now) for live in job.nodes)
    )


def _is_live(live: LiveNode, now: float) -> bool:
    return not live.has_ended and live.stream.is_open and not is_overdue(live, now)


def is_overdue(live: LiveNode, now: float) -> bool:
    return now - live.node.heard_at > max(5.0, 3 * live.stream.interval_s)


def _update(live: LiveNode, node: Node, ranks: list[Rank]) -> None:
    job = live.job
    live.node, live.ranks = node, ranks
    for rank in ranks:
        job.uids[rank.rank] = rank.uid
        if rank.exit is None:
            job.alive_at = node.heard_at
        elif rank.exit.code:
            job.failed_at = min(job.failed_at, rank.exit.at)
