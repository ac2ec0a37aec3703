"""The CPU time that the agent may spend. docs/performance.md has what it does spend."""

TOTAL_SHARE = 0.04
"""Of a core, for the agent's loop, its readers and py-spy. gRPC and NVML come on top."""
TOTAL_BURST_S = 6.0
"""How much CPU time may be saved up."""
READING_SHARE = 0.012
"""The part of the total that readings of /proc may take. The rest is left for stack dumps."""
READING_BURST_S = 1.0

_MAX_DEBT = 0.25
"""Of the burst. Work that somebody asked for is done at any cost, but must not blind us later."""


class CpuBudget:
    """A token bucket of CPU seconds. It starts full."""

    def __init__(self, burst_s: float, now: float) -> None:
        self._burst_s = self._balance_s = burst_s
        self._earned_at = now

    @property
    def level(self) -> float:
        """1 when it is full, and below 0 when it is overdrawn."""
        return self._balance_s / self._burst_s

    def earn(self, share: float, now: float) -> None:
        """Add this share of the time since the last call."""
        earned_s = share * max(0.0, now - self._earned_at)
        self._balance_s, self._earned_at = min(self._burst_s, self._balance_s + earned_s), now

    def spend(self, cpu_s: float) -> None:
        self._balance_s = max(-_MAX_DEBT * self._burst_s, self._balance_s - max(0.0, cpu_s))
