"""How many processes a round of a profile samples, and how often, within a share of a core."""

_MOST_AT_ONCE = 16
_LEAST_RATE, _MOST_RATE = 5, 50
"""Samples a second. py-spy notices a request to stop only at its next sample."""
_FIRST_RATE_IN_ALL = 200
_MOST_SAMPLES = 200
"""Of one process in one round, so that a long profile is no larger than a short one."""
_MOST_GROWTH = 2.0
_LEAST_ALLOWANCE = 0.25
"""Of a round's share, however much the earlier rounds have overspent."""


class ProfilePace:
    """Learns from each round what sampling costs here, which depends on how deep stacks are.

    It lowers the rate first. Once that is at its least, the processes take turns.
    """

    def __init__(self, share: float, round_s: float) -> None:
        self._allowance_s = share * round_s
        self._most_rate = max(_LEAST_RATE, min(_MOST_RATE, int(_MOST_SAMPLES / round_s)))
        self._rate_in_all: float = _FIRST_RATE_IN_ALL
        self._debt_s = 0.0

    def plan(self, processes: int) -> tuple[int, int]:
        """Return how many of the processes to sample in the next round, and at which rate."""
        count = max(1, min(processes, _MOST_AT_ONCE, int(self._rate_in_all / _LEAST_RATE)))
        return count, max(_LEAST_RATE, min(self._most_rate, int(self._rate_in_all / count)))

    def learn(self, count: int, rate: int, cpu_s: float) -> None:
        self._debt_s = max(0.0, self._debt_s + cpu_s - self._allowance_s)
        allowed_s = max(_LEAST_ALLOWANCE * self._allowance_s, self._allowance_s - self._debt_s)
        self._rate_in_all = count * rate * allowed_s / max(cpu_s, allowed_s / _MOST_GROWTH)
