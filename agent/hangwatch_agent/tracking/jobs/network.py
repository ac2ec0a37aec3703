"""What one node sees of a paused job's network: who does not answer, and which ports are down."""

from collections.abc import Sequence
from functools import partial

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.linux import ports
from hangwatch_agent.tracking import schedule
from hangwatch_agent.tracking.processes.routes import Route, merged
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_proto import limits


class JobNetwork:
    """Holds the node's view while a rank of the job is paused or hung, and nothing otherwise."""

    def __init__(self, readers: ReaderPool) -> None:
        self.addresses: list[str] = []
        self.routes: list[Route] = []
        self.down_ports: list[str] = []
        self._readers = readers
        # Many nodes have ports without a cable, so only one that was active can have gone down.
        self._active_at_start = {name for name, is_up in self._infiniband().items() if is_up}

    def observe(self, ranks: Sequence[RankTracker], now: float) -> None:
        """Bring the view up to date, after the ranks have been read."""
        self.addresses, self.routes, self.down_ports = [], [], []
        paused_s = [
            rank.progress.idle_s(now) for rank in ranks if rank.progress.is_in_unusual_pause(now)
        ]
        if not (paused_s or any(rank.progress.counts_stand for rank in ranks)):
            return
        routes = merged(route for rank in ranks for route in rank.process.routes.routes())
        self.addresses = sorted({route.local for route in routes})[: limits.ROUTES_PER_PART]
        news = [route for route in routes if route.unanswered_since or route.answered_at]
        self.routes = news[: limits.ROUTES_PER_PART]
        if self._active_at_start and max(paused_s, default=0.0) >= schedule.PORTS_AFTER_S:
            down = {name for name, is_up in self._infiniband().items() if not is_up}
            self.down_ports = sorted(down & self._active_at_start)
        if addresses := {route.local for route in routes if route.unanswered_since}:
            read = partial(ports.interfaces_without_link, addresses)
            self.down_ports += self._readers.try_read("interfaces", read) or ()

    def _infiniband(self) -> dict[str, bool]:
        return self._readers.try_read("ports", ports.infiniband_ports) or {}
