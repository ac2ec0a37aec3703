"""Where a rank is usually found while its job is healthy."""

from collections import Counter, deque

from hangwatch_agent.stacks.source import Stack

_SETTLE_S = 2.5
"""How long after a sample the rank must still be working for the sample to count as healthy.

CPU readings lag by up to this much.
"""
_MAX_PLACES = 256
_FIRST_SAMPLES, _FEWEST_FIRST_SAMPLES = 6, 3
"""How many samples are taken in quick succession once training has begun."""
_MAX_REPEATS = 3
"""With this many samples unconfirmed, one more of the same stack is taken for a pause."""
_MAX_COUNT = 1 << 30
"""Fits the protocol's 32 bits."""


class StackBaseline:
    """Counts the stacks at which a rank was seen while its job was healthy."""

    def __init__(self) -> None:
        self.samples = 0
        self.is_brief = False
        """Few samples will do: it has many peers, and its record shows where it has been."""
        self._visits: Counter[int] = Counter()
        self._pending: deque[tuple[int, float]] = deque(maxlen=8)

    @property
    def wants_samples(self) -> bool:
        wanted = _FEWEST_FIRST_SAMPLES if self.is_brief else _FIRST_SAMPLES
        return self.samples + len(self._pending) < wanted

    def add_sample(self, stack: Stack, at: float) -> None:
        # A long pause is one visit, however often it is sampled.
        key = hash(stack)
        if len(self._pending) < _MAX_REPEATS or self._pending[-1][0] != key:
            self._pending.append((key, at))

    def confirm_healthy(self, worked_at: float) -> None:
        """Count the samples that the rank has since moved on from."""
        while self._pending and self._pending[0][1] < worked_at - _SETTLE_S:
            self._visits[self._pending.popleft()[0]] += 1
            self.samples = min(self.samples + 1, _MAX_COUNT)
        if len(self._visits) > _MAX_PLACES:
            self._visits = Counter(dict(self._visits.most_common(_MAX_PLACES // 2)))

    def visits(self, stack: Stack | None) -> int:
        return self._visits.get(hash(stack), 0)
