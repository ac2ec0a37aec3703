"""Tells a GPU that computes from one that only spins in a collective.

Both read 100% utilization. A spinning one moves no memory and draws little, steady power. What is
little depends on the card and the model, so each job's healthy readings are learned.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import median

_IDLE_BELOW_PERCENT = 10
_SPINS_FROM_PERCENT = 70
_MEMORY_TRAFFIC_PERCENT = 5
"""The memory utilization from which a GPU computes, whatever its power."""
_LOW_SHARE_OF_LIMIT = 0.45
_LOW_SHARE_OF_PEAK = 0.7
"""Power is low below the first share of the limit, or this share of the most it computed at."""
_MOST_SPIN_WATTS, _CAPPED_SHARE_OF_LIMIT = 150, 0.85
"""A cap does not lower what a spin draws. So power below the first is low under any limit, unless
it is at this share of the limit, which only work reaches.
"""
_LOW_SHARE_OF_HEALTHY = 0.85
"""Power is also low below this share of what it usually is while the job advances."""
_HEALTHY_READINGS, _FEWEST_HEALTHY_READINGS = 30, 10
"""How many are remembered, and how many it takes to go by them."""
_POWER_SWING = 0.35
"""Power is flat if its last readings differ by no more than this share."""
_BULK_NVLINK_BYTES = 1 << 20


class GpuActivity(Enum):
    """What a GPU is doing, going by its utilization and power."""

    NO_READING = auto()
    IDLE = auto()
    COMPUTING = auto()
    SPINNING = auto()
    LOST = auto()


@dataclass(frozen=True)
class GpuReading:
    """What NVML said of one GPU at one moment. None: it did not say."""

    index: int
    uuid: str = ""
    bus: str = ""
    utilization: tuple[int, int] | None = None
    """Of the processors, and of memory, in percent."""
    power_watts: float | None = None
    power_limit_watts: float | None = None
    memory: tuple[int, int] | None = None
    processes: dict[int, int] | None = None
    """GPU memory by pid."""
    nvlink_bytes: int = 0
    error: str = ""
    lost: bool = False
    clock_mhz: int = 0
    throttle_reasons: int = 0
    """NVML's bits, without the one that says that it is idle."""


@dataclass(frozen=True)
class _HealthyReading:
    """A reading from a moment at which the GPU's rank was seen to advance."""

    watts: float
    may_be_spin: bool
    """It was busy, with no memory traffic."""


@dataclass
class GpuTracker:
    """Follows one GPU's readings, and says what it is doing and since when."""

    reading: GpuReading
    activity: GpuActivity = GpuActivity.NO_READING
    activity_since: float = 0.0
    active_at: float = 0.0
    xids: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=8))
    _peak_watts: float = 0.0
    _shows_memory_traffic: bool = False
    _quiet_watts: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    _healthy: deque[_HealthyReading] = field(
        default_factory=lambda: deque(maxlen=_HEALTHY_READINGS)
    )

    def observe(self, reading: GpuReading, at: float) -> None:
        users = self.reading.processes
        if users and reading.processes is not None and users.keys().isdisjoint(reading.processes):
            self._forget_job()
        moved = reading.nvlink_bytes - self.reading.nvlink_bytes
        activity = self._classify(reading)
        if activity == GpuActivity.COMPUTING or moved >= _BULK_NVLINK_BYTES:
            self.active_at = at
        if activity != self.activity or not self.activity_since:
            self.activity, self.activity_since = activity, at
        self.reading = reading

    def confirm_healthy(self) -> None:
        """Remember the latest reading as a healthy one, since its rank has advanced."""
        utilization, watts = self.reading.utilization, self.reading.power_watts
        if utilization and watts:
            busy, memory_busy = utilization
            may_be_spin = busy >= _SPINS_FROM_PERCENT and memory_busy < _MEMORY_TRAFFIC_PERCENT
            self._healthy.append(_HealthyReading(watts, may_be_spin))

    def _forget_job(self) -> None:
        self._healthy.clear()
        self._peak_watts = 0.0

    def _is_below_healthy(self, watts: float) -> bool:
        return watts < _LOW_SHARE_OF_HEALTHY * median(each.watts for each in self._healthy)

    def _is_low(self, watts: float, *, is_high_for_card: bool) -> bool:
        if len(self._healthy) >= _FEWEST_HEALTHY_READINGS:
            if self._is_below_healthy(watts):
                return True
            if all(each.may_be_spin for each in self._healthy):  # This is how the job computes.
                return False
        return not is_high_for_card or watts < _LOW_SHARE_OF_PEAK * self._peak_watts

    def _classify(self, reading: GpuReading) -> GpuActivity:
        if reading.lost:
            return GpuActivity.LOST
        watts, limit = reading.power_watts, reading.power_limit_watts
        high = bool(watts and limit and watts > _most_spin_watts(limit))
        if reading.utilization is None:
            return GpuActivity.COMPUTING if high else GpuActivity.NO_READING
        busy, memory_busy = reading.utilization
        if memory_busy >= _MEMORY_TRAFFIC_PERCENT and busy:
            self._peak_watts = max(self._peak_watts, watts or 0)
            self._shows_memory_traffic = True
            self._quiet_watts.clear()
            return GpuActivity.COMPUTING
        if busy < _SPINS_FROM_PERCENT:
            self._quiet_watts.clear()
            return GpuActivity.IDLE if busy < _IDLE_BELOW_PERCENT else GpuActivity.COMPUTING
        if watts is None:
            return GpuActivity.SPINNING
        self._quiet_watts.append(watts)
        flat = max(self._quiet_watts) - min(self._quiet_watts) <= _POWER_SWING * watts
        if limit or self._shows_memory_traffic:
            low = self._is_low(watts, is_high_for_card=high)
        elif len(self._healthy) >= _FEWEST_HEALTHY_READINGS:
            low = self._is_below_healthy(watts)  # As on a GB10, which tells neither.
        else:
            return GpuActivity.NO_READING if flat else GpuActivity.COMPUTING
        return GpuActivity.SPINNING if low and flat else GpuActivity.COMPUTING


def _most_spin_watts(limit_watts: float) -> float:
    """Return the most that a GPU with this power limit may draw while it spins."""
    capped = min(_MOST_SPIN_WATTS, _CAPPED_SHARE_OF_LIMIT * limit_watts)
    return max(_LOW_SHARE_OF_LIMIT * limit_watts, capped)
