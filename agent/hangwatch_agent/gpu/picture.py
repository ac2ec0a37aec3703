"""Tells a GPU that computes from one that only spins in a collective.

Both read 100% utilization. A spinning one moves no memory and draws little, steady power.
"""

from collections import deque
from dataclasses import dataclass, field

from hangwatch_proto import watch_pb2 as pb

_IDLE_BELOW_PERCENT = 10
_SPINS_FROM_PERCENT = 70
_MEMORY_TRAFFIC_PERCENT = 5
_LOW_SHARE_OF_LIMIT = 0.45
_LOW_SHARE_OF_PEAK = 0.7
_POWER_SWING = 0.35
_BULK_NVLINK_BYTES = 1 << 20


@dataclass(frozen=True)
class Reading:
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


@dataclass
class GpuWatch:
    reading: Reading
    picture: pb.Gpu.Picture = pb.Gpu.NO_READING
    picture_since: float = 0.0
    active_at: float = 0.0
    xids: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=8))
    _peak_watts: float = 0.0
    _quiet_watts: deque[float] = field(default_factory=lambda: deque(maxlen=3))

    def observe(self, reading: Reading, at: float) -> None:
        moved = reading.nvlink_bytes - self.reading.nvlink_bytes
        picture = self._classify(reading)
        if picture == pb.Gpu.COMPUTING or moved >= _BULK_NVLINK_BYTES:
            self.active_at = at
        if picture != self.picture or not self.picture_since:
            self.picture, self.picture_since = picture, at
        self.reading = reading

    def fill(self, message: pb.Gpu, *, shared: bool) -> None:
        reading = self.reading
        message.uuid, message.index, message.error = reading.uuid, reading.index, reading.error
        message.picture, message.picture_since = self.picture, self.picture_since
        if shared and self.picture in (pb.Gpu.COMPUTING, pb.Gpu.SPINNING):
            message.picture, message.error = pb.Gpu.NO_READING, "other processes share this GPU"
        elif not shared:
            message.active_at = self.active_at
        if message.picture == pb.Gpu.NO_READING and not message.error:
            message.error = "NVML gives no utilization for it, as under MIG"
        if reading.utilization:
            message.utilization_percent, message.memory_utilization_percent = reading.utilization
        if reading.power_watts is not None:
            message.power_watts = reading.power_watts
        if reading.power_limit_watts is not None:
            message.power_limit_watts = reading.power_limit_watts
        if reading.memory:
            message.memory_used_bytes, message.memory_total_bytes = reading.memory
        for code, at in self.xids:
            message.xids.add(code=code, at=at)

    def _classify(self, reading: Reading) -> pb.Gpu.Picture:
        if reading.lost:
            return pb.Gpu.LOST
        watts, limit = reading.power_watts, reading.power_limit_watts
        high = bool(watts and limit and watts > _LOW_SHARE_OF_LIMIT * limit)
        if reading.utilization is None:
            return pb.Gpu.COMPUTING if high else pb.Gpu.NO_READING
        busy, memory_busy = reading.utilization
        if memory_busy >= _MEMORY_TRAFFIC_PERCENT and busy:
            self._peak_watts = max(self._peak_watts, watts or 0)
            self._quiet_watts.clear()
            return pb.Gpu.COMPUTING
        if busy < _SPINS_FROM_PERCENT:
            self._quiet_watts.clear()
            return pb.Gpu.IDLE if busy < _IDLE_BELOW_PERCENT else pb.Gpu.COMPUTING
        if watts is None:
            return pb.Gpu.SPINNING
        self._quiet_watts.append(watts)
        # Small cards spin at over half their limit, but still well below what they compute at.
        low = not high or watts < _LOW_SHARE_OF_PEAK * self._peak_watts
        flat = max(self._quiet_watts) - min(self._quiet_watts) <= _POWER_SWING * watts
        return pb.Gpu.SPINNING if low and flat else pb.Gpu.COMPUTING
