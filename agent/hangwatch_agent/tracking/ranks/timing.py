"""Where one rank's time has gone lately."""

from collections import deque
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from hangwatch_agent.gpu.activity import GpuReading
from hangwatch_agent.stacks.time_use import TimeUse, Use, add_up

_WINDOW_S, _LONGEST_WINDOW_S = 30.0, 300.0
_PAUSES_PER_WINDOW = 12
"""A job with long steps needs a longer window."""
_RECORDINGS_WINDOW_S = 60.0
"""Without the probe, samples come in short bursts."""
_STALE_S = 300.0
_FEWEST_SAMPLES = 20


class GpuUse(NamedTuple):
    """The means of one GPU's readings over a stretch of time. watch.proto explains the fields."""

    busy: float
    clock_mhz: float
    throttled: float
    throttle_reasons: int
    power_limit_watts: float


class _Burst(NamedTuple):
    """Samples that were taken one after another."""

    ended_at: float
    samples: list[tuple[float, Use]]
    asleep_s: float


class RankTiming:
    """Keeps the last half minute of a rank's samples and GPU readings."""

    def __init__(self) -> None:
        self.sampled_at = 0.0
        self._bursts: deque[_Burst] = deque()
        self._gpu_readings: deque[tuple[float, GpuReading]] = deque()
        self._window_s = _WINDOW_S

    def add_from_probe(
        self, samples: list[tuple[float, Use]], asleep: float, usual_pause_s: float, now: float
    ) -> None:
        window_s = min(_LONGEST_WINDOW_S, max(_WINDOW_S, _PAUSES_PER_WINDOW * usual_pause_s))
        self._add(samples, asleep, window_s, now)

    def add_from_recording(
        self, samples: list[tuple[float, Use]], asleep: float, now: float
    ) -> None:
        self._add(samples, asleep, _RECORDINGS_WINDOW_S, now)

    def add_gpu_reading(self, reading: GpuReading, now: float) -> None:
        self._gpu_readings.append((now, reading))
        while self._gpu_readings[0][0] < now - _WINDOW_S:
            self._gpu_readings.popleft()

    def time_use(self, now: float) -> TimeUse | None:
        samples = [sample for burst in self._bursts for sample in burst.samples]
        if len(samples) < _FEWEST_SAMPLES or now - self.sampled_at > _STALE_S:
            return None
        span_s = sum(seconds for seconds, _ in samples)
        return add_up(samples, sum(burst.asleep_s for burst in self._bursts) / (span_s or 1))

    def gpu_use(self, since: float) -> GpuUse | None:
        return _mean_of(reading for at, reading in self._gpu_readings if at >= since)

    def _add(
        self, samples: list[tuple[float, Use]], asleep: float, window_s: float, now: float
    ) -> None:
        self.sampled_at = now
        self._bursts.append(_Burst(now, samples, asleep * sum(seconds for seconds, _ in samples)))
        while self._bursts[0].ended_at <= now - window_s:
            self._bursts.popleft()


def _mean_of(readings: Iterable[GpuReading]) -> GpuUse | None:
    known = [(reading, reading.utilization[0]) for reading in readings if reading.utilization]
    if not known:
        return None
    reasons = 0
    for reading, _ in known:
        reasons |= reading.throttle_reasons
    return GpuUse(
        fmean(percent for _, percent in known) / 100,
        fmean(reading.clock_mhz for reading, _ in known),
        fmean(bool(reading.throttle_reasons) for reading, _ in known),
        reasons,
        known[-1][0].power_limit_watts or 0.0,
    )
