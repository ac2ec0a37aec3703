"""The CPU time that the agent may spend. docs/performance.md has what it does spend."""

import math
import resource
import time
from collections.abc import Callable

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.tracking import schedule
from hangwatch_agent.tracking.schedule import Priority

SHARE = 0.04
"""Of a core, for the agent's loop, its readers and py-spy. gRPC and NVML come on top."""
SAVINGS_S = 6.0
"""How much CPU time may be saved up, on a node of few ranks."""
_SAVINGS_PER_RANK_S = 0.15
"""A crowded node may save up more, since one report takes several dumps of each of its ranks."""
PROFILE_RANKS_SHARE, PROFILE_CHILDREN_SHARE = 0.3, 0.2
"""Of a core, while a profile runs. Each has a `ProfileBudget` of its own."""
_PROFILE_MOST_GROWTH = 2.0
"""A round of a profile takes at most this many times the samples of the last."""
_PROFILE_LEAST_ALLOWANCE = 0.25
"""A round gets this much of its share, however much the earlier rounds have overspent."""
_MAX_DEBT = 0.25
"""Of the savings. Work that cannot wait is done at any cost, but must not blind us for long."""
_RESERVES = {
    Priority.ROUTINE: 2 / 3,
    Priority.NEEDED: 1 / 3,
    Priority.URGENT: 0.0,
    Priority.REQUESTED: -math.inf,
}
"""The share of the savings that work of each priority must leave to more important work."""
_SPACED_SHARE = 0.007
"""Of a core, for a kind of reading that is repeated and grows with the job, as those of /proc."""
_URGENT_SHARE = 0.1
"""The same while a report may be waiting for them."""
_AFFORDED_GAP_S = 1.8
"""While the savings are ample, such readings are never spaced out further than this."""
LONGEST_GAP_S = 20.0
"""Between two readings of one kind, even with no savings left."""


class Budget:
    """A token bucket of CPU seconds, which pays for all work but a profile. It starts full."""

    def __init__(self, used_s: Callable[[], float], now: float) -> None:
        """`used_s` gives the CPU time that has been used so far."""
        self._used_s, self._settled_at = used_s, now
        self._balance_s = self._savings_s = SAVINGS_S
        self._charged_s, self._exempt_s = used_s(), 0.0

    @property
    def level(self) -> float:
        """1 when it is full, and below 0 when it is overdrawn."""
        return self._balance_s / self._savings_s

    def provide_for(self, ranks: int) -> None:
        """Raise the bucket's capacity for this many ranks, and credit the increase."""
        more_s = max(0.0, ranks * _SAVINGS_PER_RANK_S - self._savings_s)
        self._savings_s, self._balance_s = self._savings_s + more_s, self._balance_s + more_s

    def allows(self, priority: Priority) -> bool:
        return self.level > _RESERVES[priority]

    def allows_again(self, cost_s: float, gap_s: float, *, is_urgent: bool) -> bool:
        """Tell whether a repeated reading of this cost may be taken, `gap_s` after the last one.

        Even an urgent one leaves the last third of the savings to dumps.
        """
        if is_urgent and self.allows(Priority.NEEDED):
            return gap_s >= cost_s / _URGENT_SHARE
        longest_s = _AFFORDED_GAP_S if self.allows(Priority.ROUTINE) else LONGEST_GAP_S
        return gap_s >= min(spacing_s(cost_s), longest_s)

    def settle(self, now: float, *, is_free: bool = False) -> None:
        """Add what was earned since the last call, and take off what was used unless it is free."""
        earned_s, self._settled_at = SHARE * max(0.0, now - self._settled_at), now
        self._balance_s = min(self._savings_s, self._balance_s + earned_s)
        used_s = max(self._charged_s, self._used_s() - self._exempt_s)
        self.spend(0.0 if is_free else used_s - self._charged_s)
        self._charged_s = used_s

    def spend(self, cpu_s: float) -> None:
        self._balance_s = max(-_MAX_DEBT * self._savings_s, self._balance_s - cpu_s)

    def exempt(self, cpu_s: float) -> None:
        """Leave out what a child process, just ended, has cost. Any thread may call this."""
        self._exempt_s += cpu_s


class ProfileBudget:
    """Keeps a profile within a share of a core, by what its earlier rounds have cost.

    It is apart from `Budget`, whose savings a profile would use up in seconds, and which must be
    there if the job hangs. It lowers the rate first, and then lets the processes take turns.
    """

    def __init__(self, share: float, round_s: float) -> None:
        self._allowance_s = share * round_s
        rate = min(schedule.PROFILE_MOST_RATE, int(schedule.PROFILE_ROUND_SAMPLES / round_s))
        self._most_rate = max(schedule.PROFILE_LEAST_RATE, rate)
        self._rate_in_all: float = schedule.PROFILE_FIRST_RATE_IN_ALL
        self._debt_s = 0.0

    def plan(self, processes: int) -> tuple[int, int]:
        """Return how many of the processes to sample in the next round, and at which rate."""
        least_rate, at_once = schedule.PROFILE_LEAST_RATE, schedule.PROFILE_MOST_AT_ONCE
        count = max(1, min(processes, at_once, int(self._rate_in_all / least_rate)))
        return count, max(least_rate, min(self._most_rate, int(self._rate_in_all / count)))

    def charge(self, count: int, rate: int, cpu_s: float) -> None:
        """Note what a round has cost, which depends on how deep the stacks are."""
        self._debt_s = max(0.0, self._debt_s + cpu_s - self._allowance_s)
        least_s = _PROFILE_LEAST_ALLOWANCE * self._allowance_s
        allowed_s = max(least_s, self._allowance_s - self._debt_s)
        self._rate_in_all = count * rate * allowed_s / max(cpu_s, allowed_s / _PROFILE_MOST_GROWTH)


def spacing_s(cost_s: float) -> float:
    """Return how far apart readings of this cost must be to leave most of the budget to others."""
    return cost_s / _SPACED_SHARE


def used_by_agent_s(readers: ReaderPool) -> float:
    """Return the CPU time of the calling loop, its readers and its ended children.

    The time of the whole process would not do, since a coordinator may share it.
    """
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + readers.cpu_s + children.ru_utime + children.ru_stime
