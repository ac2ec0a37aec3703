"""Asks a job's agents for a profile, and passes their samples on to whoever wants it."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from hangwatch_coordinator.export.pace import loss_fields
from hangwatch_coordinator.incidents.state import Family
from hangwatch_coordinator.model.documents import IncidentDocument
from hangwatch_coordinator.rpc.queries import Queries
from hangwatch_coordinator.tracking.monitor import JobMonitor
from hangwatch_coordinator.tracking.registry import AgentStream, LiveNode
from hangwatch_proto import profile_pb2 as pb
from hangwatch_proto import profiling, watch_pb2
from hangwatch_proto.errors import HangwatchError

_BEGINNING_S = 5.0
"""How long an agent may take to say that it has begun."""
_DELIVERY_S = 30.0
"""How long after the end of the sampling its samples are waited for."""
_POLL_S = 0.1


@dataclass(eq=False)
class _Request:
    """What one agent has been asked, and what has come of it so far."""

    stream: AgentStream
    update: pb.ProfileUpdate
    has_begun: bool = False
    is_settled: bool = False


class Profiles:
    """The profiles under way. Their samples pass through unread, so they delay no detection."""

    def __init__(self, queries: Queries) -> None:
        self._queries = queries
        self._requests: dict[int, _Request] = {}

    def find(self, query: pb.ProfileQuery) -> pb.ProfiledJobs:
        monitors = self._queries.monitors(query.subject)
        return pb.ProfiledJobs(jobs=[_job(each) for each in monitors if each.reachable_nodes()])

    async def take(
        self,
        query: pb.ProfileQuery,
        stopping: "asyncio.Future[object]",
        write: Callable[[pb.ProfileUpdate], Awaitable[None]],
    ) -> None:
        """Have a job sampled, and `write` each node's samples as they arrive.

        The agents stop early once `stopping` is done, or this is cancelled.
        """
        if not profiling.SHORTEST_S <= query.duration_s <= profiling.LONGEST_S:
            raise HangwatchError(f"a profile cannot last {query.duration_s:g} s")
        monitors = self._queries.monitors(query.subject)
        if (monitor := next((m for m in monitors if m.job.id == query.subject), None)) is None:
            raise HangwatchError(f"job {query.subject[:64]!r} is no longer running")
        started_at, pending = time.monotonic(), self._ask(monitor, query.duration_s)
        ends_at = started_at + query.duration_s
        try:
            while pending:
                await asyncio.sleep(_POLL_S)
                now = time.monotonic()
                if stopping.done() and now < ends_at:
                    ends_at = now
                    _stop(pending)
                # While some agents sample, there is no hurry to give up on the others.
                is_sampling = any(request.has_begun for request in pending.values())
                for request_id, request in list(pending.items()):
                    due_at = ends_at + _DELIVERY_S if is_sampling else started_at + _BEGINNING_S
                    if request.is_settled or now > due_at:
                        del pending[request_id], self._requests[request_id]
                        await write(request.update)
        finally:
            _stop(pending)
            for request_id in pending:
                del self._requests[request_id]
        await write(pb.ProfileUpdate(job=_job(monitor)))

    async def receive(self, deliveries: AsyncIterator[pb.Delivery]) -> None:
        """Take an agent's samples. If nobody waits for them, return at once, which stops it."""
        first = await anext(deliveries, pb.Delivery())
        request = self._requests.get(first.id)
        if request is None or request.has_begun:
            return
        request.has_begun, update = True, request.update
        update.outcome = update.BROKEN_OFF
        try:
            last = await anext(deliveries, pb.Delivery())
            if last.is_busy:
                update.outcome = update.BUSY
            elif last.samples:
                update.outcome, update.samples = update.DELIVERED, last.samples
        finally:
            request.is_settled = True

    def _ask(self, monitor: JobMonitor, duration_s: float) -> dict[int, _Request]:
        """Send a request to each of a job's agents, and return the requests by their ids."""
        by_stream: dict[AgentStream, list[LiveNode]] = defaultdict(list)
        for live in monitor.job.nodes:
            if not live.has_ended:
                by_stream[live.stream].append(live)
        requests = {}
        for stream, nodes in by_stream.items():
            ranks = [number for live in nodes for number in live.node.ranks]
            outcome = pb.ProfileUpdate.NOT_BEGUN
            update = pb.ProfileUpdate(node=nodes[0].node.name, ranks=ranks, outcome=outcome)
            message = watch_pb2.ProfileRequest(
                id=secrets.randbits(64), parts=[live.key for live in nodes], duration_s=duration_s
            )
            requests[message.id] = _Request(stream, update, is_settled=not stream.is_open)
            stream.send(watch_pb2.Command(profile=message))
        self._requests |= requests
        return requests


def _stop(requests: dict[int, _Request]) -> None:
    for request_id, request in requests.items():
        request.stream.send(watch_pb2.Command(profile=watch_pb2.ProfileRequest(id=request_id)))


def _hang_notice(incident: IncidentDocument) -> str:
    """Return what a profile says first while its job hangs, since it then shows only the waits."""
    return (
        f"This job has an open {incident['kind']}, so the profile shows where it stands. "
        f"{incident['summary']} `hangwatch incidents {incident['id']}` has the report."
    )


def _job(monitor: JobMonitor) -> pb.ProfiledJob:
    job, hang = monitor.job, monitor.incidents.open.get(Family.HANG)
    return pb.ProfiledJob(
        open_hang=_hang_notice(hang.report.document) if hang else "",
        id=job.id,
        name=job.name,
        attempt=job.attempt,
        world_size=job.identity[1],
        **loss_fields(monitor.pace.balance),
    )
