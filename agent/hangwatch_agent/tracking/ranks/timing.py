"""Keeps the shares of one rank's time over a window that follows changes quickly."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from hangwatch_agent.gpu.activity import GpuReading
from hangwatch_agent.stacks.time_use import Spell, Tally, TimeUse, tally
from hangwatch_proto.frames.uses import Use

_WINDOW_S, _LONGEST_WINDOW_S = 30.0, 300.0
_PAUSES_PER_WINDOW = 12
"""A job with long steps needs a window that holds so many of its usual pauses."""
_RECORDINGS_WINDOW_S = 60.0
"""The window without the probe, when samples come in short bursts."""
_GPU_WINDOW_S = 8.0
_STALE_S = 300.0
_FEWEST_SAMPLES = 20
_CHANGE_ERRORS, _CHANGE_SPELL_ERRORS = 3.0, 1.5
"""The waiting share has changed if it moves by so many standard errors of sampling, and by so many
of those that follow from the lengths of the waits. The second keeps one pause from being a change.
"""


class GpuUse(NamedTuple):
    """The means of one GPU's readings over a stretch of time. timing.proto explains them."""

    busy: float
    clock_mhz: float
    throttled: float
    throttle_reasons: int
    power_limit_watts: float


class RankTiming:
    """Sums up a rank's samples of the last half minute, or since its waiting share last changed."""

    def __init__(self) -> None:
        self._tallies: deque[tuple[float, Tally]] = deque()
        """Each with the time of its last sample."""
        self._spell = Spell()
        self._shares: TimeUse | None = None
        self._gpu_readings: deque[tuple[float, GpuReading]] = deque()

    def add_from_probe(
        self, samples: Iterable[tuple[float, Use]], asleep: float, usual_pause_s: float, now: float
    ) -> None:
        """Add samples that go on where the last ones ended."""
        sums, self._spell = tally(samples, asleep, self._spell)
        window_s = min(_LONGEST_WINDOW_S, max(_WINDOW_S, _PAUSES_PER_WINDOW * usual_pause_s))
        self._add(sums, window_s, now)

    def add_from_recording(
        self, samples: Iterable[tuple[float, Use]], asleep: float, now: float
    ) -> None:
        """Add a burst of samples that stands alone."""
        self._add(tally(samples, asleep)[0], _RECORDINGS_WINDOW_S, now)

    def add_gpu_reading(self, reading: GpuReading, now: float) -> None:
        self._gpu_readings.append((now, reading))
        while self._gpu_readings[0][0] < now - _GPU_WINDOW_S:
            self._gpu_readings.popleft()

    def time_use(self, now: float) -> TimeUse | None:
        """Return the shares over the window, or None if its samples are too few or too old."""
        return self._shares if self._tallies and now - self._tallies[-1][0] <= _STALE_S else None

    def gpu_use(self) -> GpuUse | None:
        return _mean_of(reading for _, reading in self._gpu_readings)

    def _add(self, sums: Tally, window_s: float, now: float) -> None:
        if not sums.span_s:
            return
        self._tallies.append((now, sums))
        while self._tallies[0][0] <= now - window_s:
            self._tallies.popleft()
        for _ in range(_last_change([each for _, each in self._tallies])):
            self._tallies.popleft()
        total = Tally.total(each for _, each in self._tallies)
        self._shares = total.shares() if total.samples >= _FEWEST_SAMPLES else None


def _last_change(tallies: list[Tally]) -> int:
    """Return how many of these came before a recent change of the waiting share, or 0 for none."""
    for count in (len(tallies) - recent for recent in (1, 2, 4) if recent < len(tallies)):
        sides = Tally.total(tallies[:count]), Tally.total(tallies[count:])
        if min(side.samples for side in sides) >= _FEWEST_SAMPLES and _differ(*sides):
            return count
    return 0


def _differ(before: Tally, after: Tally) -> bool:
    """Return whether two waiting shares differ by more than chance.

    The arcsine of a share's root has the variance 1/(4n) over n samples, whatever the share.
    """
    old, new = before.shares(), after.shares()
    distance = abs(math.asin(math.sqrt(new.waiting)) - math.asin(math.sqrt(old.waiting)))
    sampling_error = math.sqrt(1 / before.samples + 1 / after.samples) / 2
    spell_error = min(
        math.hypot(old.wait_error, new.wait_error), math.hypot(old.work_error, new.work_error)
    )
    return (
        distance > _CHANGE_ERRORS * sampling_error
        and abs(new.waiting - old.waiting) > _CHANGE_SPELL_ERRORS * spell_error
    )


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
