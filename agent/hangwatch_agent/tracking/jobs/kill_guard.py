"""The last check before SIGKILL. The coordinator decides to kill, and the agent may refuse."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from hangwatch_agent.linux import procfs, signals
from hangwatch_agent.stacks import pyspy
from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.jobs.descendants import descendants
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.schedule import Priority

log = logging.getLogger(__name__)

_FRESH_S = 5.0
"""How old a reading or a stack may be for a kill to rest on it."""
_PENDING_S = 4.0
"""How long a request waits for fresh readings. The coordinator repeats it while it holds."""
_DUMP_UNDER_WAY_S = 1.0
"""A dump that began this shortly before the request serves it."""
_SHORTEST_STILL_S = 2.0
"""It takes two rounds to see that a rank stands still."""
_ATTENDED_S = 600.0
"""For how long after a debugger or a terminal was seen a person is assumed to be there.

Between two typed commands the program runs, and shows neither.
"""


class Refusal(NamedTuple):
    """Why a job may not be killed now."""

    reason: str
    is_stale: bool = False
    """Newer readings may lift it."""


class KillGuard:
    """Holds a request to kill one job's ranks, and carries it out only if that is safe."""

    def __init__(
        self,
        job_name: str,
        all_ranks: Callable[[], Collection[RankTracker]],
        collectors: Collectors,
    ) -> None:
        """`all_ranks` also gives those that have ended, since they may have left workers behind."""
        self._all_ranks = all_ranks
        self.has_killed = False
        self.requested_at = 0.0
        """When the pending request came. 0 if there is none."""
        self._job_name, self._collectors = job_name, collectors
        self._still_for_s = 0.0
        self._told: set[str] = set()

    def request(self, ranks: Sequence[RankTracker], still_for_s: float, now: float) -> None:
        if self.has_killed or not self._collectors.settings.allow_kill:
            return
        self._still_for_s = max(still_for_s, _SHORTEST_STILL_S)
        if refusal := objection_to_ending(ranks, self._still_for_s, now):
            self._refuse(refusal)
            return
        self.requested_at = now
        for rank in ranks:
            if rank.process.main.ran_since_sample:
                self._collectors.sampler.request(rank.process, Priority.URGENT)

    def review(self, ranks: Sequence[RankTracker], now: float, others: Collection[int]) -> bool:
        """Decide on the pending request, after a round of readings. Tells whether it killed.

        `others` are the pids of other jobs. They are spared even if one of our ranks started them.
        """
        if not self.requested_at:
            return False
        waited_s, refusal = now - self.requested_at, self._refusal(ranks, now)
        if refusal and refusal.is_stale and waited_s < _PENDING_S:
            return False
        self.requested_at = 0.0
        if refusal:
            self._refuse(refusal)
        elif ranks and waited_s < _PENDING_S + _FRESH_S:  # An older one may no longer be meant.
            self._kill(ranks, others)
        return self.has_killed

    def _refusal(self, ranks: Sequence[RankTracker], now: float) -> Refusal | None:
        if objection := objection_to_ending(ranks, self._still_for_s, now):
            return objection
        oldest = max(self.requested_at, now - _FRESH_S)
        for rank in ranks:
            process, name = rank.process, f"rank {rank.role.rank}"
            if process.observed_at < oldest:
                return Refusal(f"{name} has not been read lately", is_stale=True)
            if process.main.confirmed_at < oldest - _DUMP_UNDER_WAY_S:
                return Refusal(f"the stack of {name} has not been read lately", is_stale=True)
        for rank in ranks:
            pids = [process.pid for process in rank.processes]
            key, name = ("tracer", rank.pid), f"rank {rank.role.rank}"
            is_traced = self._collectors.readers.try_read(key, partial(_is_any_traced, pids))
            if is_traced is None:
                return Refusal(f"{name} has not been read lately", is_stale=True)
            if is_traced:
                return Refusal(f"{name} is under a tracer")
            # A probe gives stacks without ptrace, but not its children's, nor a read of a terminal.
            may_trace = partial(procfs.may_trace, rank.pid)
            if not (pyspy.executable() and self._collectors.readers.try_read(key, may_trace)):
                return Refusal(f"{name} cannot be read from outside, as with ptrace denied")
        return None

    def _refuse(self, refusal: Refusal) -> None:
        self.requested_at = 0.0
        if refusal.reason not in self._told:
            self._told.add(refusal.reason)
            log.warning("not ending %s: %s", self._job_name, refusal.reason)

    def _kill(self, ranks: Sequence[RankTracker], others: Collection[int]) -> None:
        # They are listed first: once a rank is dead, nothing shows whose its children were.
        entries = [rank.role.entry for rank in self._all_ranks()]
        below = descendants(entries, others, self._collectors.readers)
        targets = [(rank.pid, rank.process.stat.start_ticks) for rank in ranks]
        self.has_killed, forbidden = True, []
        for pid, start_ticks in targets + [(each.pid, each.start_ticks) for each in below]:
            try:
                signals.kill(pid, start_ticks)
            except PermissionError:
                forbidden.append(pid)
        # Afterwards, because this blocks if nobody reads our stderr.
        log.warning("ending the ranks of %s, as --kill-on asks", self._job_name)
        for pid in forbidden:
            log.warning("may not kill pid %d: the agent needs its user, or CAP_KILL", pid)


def objection_to_ending(
    ranks: Sequence[RankTracker], still_for_s: float, now: float
) -> Refusal | None:
    """Return what speaks against a kill in the readings that we already have."""
    if ranks and all(rank.process.is_stopped for rank in ranks):
        return Refusal("all its ranks on this node are stopped, so it may be suspended")
    for rank in ranks:
        name = f"rank {rank.role.rank}"
        for process in rank.processes:
            if process.debugger_at and now - process.debugger_at < _ATTENDED_S:
                return Refusal(f"{name} is in a debugger, or was a moment ago")
            if process.terminal_at and now - process.terminal_at < _ATTENDED_S:
                return Refusal(f"{name} is reading a terminal, or was a moment ago")
    for rank in ranks:
        if now - rank.no_progress_since < still_for_s:
            return Refusal(f"rank {rank.role.rank} may have moved")
        if any(now - process.io_at < _FRESH_S for process in rank.processes):
            return Refusal(f"rank {rank.role.rank} moves data, and may be saving a checkpoint")
    return None


def _is_any_traced(pids: Sequence[int]) -> bool:
    for pid in pids:
        try:
            if any(procfs.status_numbers(pid, "TracerPid")):
                return True
        except (FileNotFoundError, ProcessLookupError):
            continue
    return False
