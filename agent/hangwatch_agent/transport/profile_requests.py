"""Carries out the coordinator's requests for profiles, one at a time."""

from hangwatch_agent.tracking.budget import Budget
from hangwatch_agent.tracking.node import Node
from hangwatch_agent.tracking.on_request.profiler import Profiler
from hangwatch_agent.transport.connection import CoordinatorConnection
from hangwatch_proto import profiling
from hangwatch_proto import watch_pb2 as pb


class ProfileRequests:
    """Holds the profile that is under way. Only the agent's loop may call it."""

    def __init__(self, node: Node, budget: Budget, connection: CoordinatorConnection) -> None:
        self._node, self._budget, self._connection = node, budget, connection
        self._profiler: Profiler | None = None
        self._request_id = 0

    def obey(self, request: pb.ProfileRequest) -> None:
        """Begin a profile, or stop the one with this id if the request has no duration."""
        if not request.duration_s > 0:
            if request.id == self._request_id:
                self.stop()
            return
        if (delivery := self._connection.begin_delivery(request.id)) is None:
            return
        if self._profiler and not self._profiler.is_done:
            delivery.refuse()
        elif jobs := [job for job in self._node.jobs if job.id in request.parts]:
            duration_s = min(max(request.duration_s, profiling.SHORTEST_S), profiling.LONGEST_S)
            send_source = self._node.settings.send_source
            self._profiler = Profiler(
                jobs, duration_s, delivery.send, self._budget.exempt, send_source=send_source
            )
            self._request_id = request.id
            delivery.on_end(self._profiler.stop)
        else:
            delivery.send(None)

    def follow(self) -> None:
        """Call it after each round, which may have found new workers."""
        if self._profiler and self._profiler.is_done:
            self._profiler = None
        if self._profiler:
            self._profiler.follow_processes()

    def stop(self) -> None:
        if self._profiler:
            self._profiler.stop()
