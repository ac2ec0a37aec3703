"""Adds up a job's steps and its lost time."""

from collections import defaultdict, deque
from typing import NamedTuple

from hangwatch_coordinator.catalog.counter_names import Merit, is_named_step, merit_of
from hangwatch_coordinator.model.assessment import Assessment, StepKey
from hangwatch_coordinator.model.evidence import NEVER, SURVEYED_RANKS, LoopCounter
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.terms import State
from hangwatch_coordinator.model.timing import Balance, Pace

_WINDOW_S = 30.0
_SHORTEST_SPAN_S = 2.0
_UNREAD_S = 15.0
"""A step counter may go unread for this long. Any longer, and it has stood still."""
_FEWEST_POINTS = 3
"""Kept however old they are: without the probe, steps are read seldom."""
_GOING_ON = (State.RUNNING, State.WAITING)
"""The waiting in a hang is no loss to slow ranks."""


class _Point(NamedTuple):
    """How many steps the job had taken at one moment."""

    at: float
    steps: int


class _Reading(NamedTuple):
    """One value of a step counter, with the epoch if that is counted too."""

    at: float
    key: StepKey
    value: int
    epoch: int | None


class PaceMeter:
    """Follows the step counter and the balance of one job through its diagnoses."""

    def __init__(self) -> None:
        self.pace = Pace()
        self._points: deque[_Point] = deque()
        self._last: _Reading | None = None
        self._highest, self._restarts = 0, False
        self._most_steps: int | None = None
        """Of any one counter: a final evaluation has a counter of its own."""
        self._measured_at: float | None = None
        self._measured_s = self._lost_s = 0.0
        self._lost_to_s: dict[int, float] = defaultdict(float)

    def follow(self, diagnosis: Diagnosis, balance: Balance) -> None:
        self._count_steps(diagnosis)
        self._add_loss(balance if diagnosis.state in _GOING_ON else Balance(), diagnosis.now)
        self.pace = Pace(
            Balance() if diagnosis.is_over else balance,
            None if diagnosis.is_over else self._rate(diagnosis),
            self._most_steps,
            self._whole_run(),
        )

    def _count_steps(self, diagnosis: Diagnosis) -> None:
        """A counter that starts again with each epoch goes on from where it was."""
        readings = (_reading(each) for each in diagnosis.assessments[:SURVEYED_RANKS])
        new, last = max(filter(None, readings), key=lambda r: r.at, default=None), self._last
        if new is None:
            return
        if last is None or new.key != last.key:
            self._points, self._highest = deque([_Point(new.at, new.value)]), 0
            self._restarts = False
        elif new.at > last.at and not last.value - 2 <= new.value <= last.value:
            self._add_point(last, new)
        else:
            return
        self._last, self._highest = new, max(self._highest, new.value)
        by_epochs = (new.epoch or 0) * (self._highest + 1) + new.value if self._restarts else 0
        self._most_steps = max(self._most_steps or 0, self._points[-1].steps, by_epochs)
        while len(self._points) > _FEWEST_POINTS and self._points[1].at < diagnosis.now - _WINDOW_S:
            self._points.popleft()

    def _add_point(self, last: _Reading, new: _Reading) -> None:
        """Short epochs may pass unseen between two readings."""
        total, has_fallen = self._points[-1].steps + new.value - last.value, new.value < last.value
        self._restarts |= has_fallen
        epochs = 0 if new.epoch is None or last.epoch is None else new.epoch - last.epoch
        if self._restarts and epochs > 0:
            total += epochs * (max(self._highest, new.value) + 1)
        elif has_fallen:  # How far the last epoch went is not known, nor is the rate.
            total += last.value
            self._points.clear()
        self._points.append(_Point(new.at, total))

    def _rate(self, diagnosis: Diagnosis) -> float | None:
        if not self._points:
            return None
        if diagnosis.fault and diagnosis.fault.is_due:
            return 0.0
        first, last = self._points[0], self._points[-1]
        if last.at - first.at < _SHORTEST_SPAN_S:
            return self.pace.steps_per_second
        until = (
            diagnosis.now if diagnosis.state.is_paused else max(last.at, diagnosis.now - _UNREAD_S)
        )
        return (last.steps - first.steps) / (until - first.at)

    def _add_loss(self, balance: Balance, now: float) -> None:
        elapsed_s, self._measured_at = now - (self._measured_at or now), now
        if balance.lost is not None:
            self._measured_s += elapsed_s
            self._lost_s += balance.lost * elapsed_s
            for number in balance.laggards[:SURVEYED_RANKS]:
                self._lost_to_s[number] += balance.lost * elapsed_s

    def _whole_run(self) -> Balance:
        if not self._measured_s:
            return Balance()
        mostly = (n for n, lost_s in self._lost_to_s.items() if lost_s > self._lost_s / 2)
        return Balance(self._lost_s / self._measured_s, tuple(sorted(mostly)))


def _reading(assessment: Assessment) -> _Reading | None:
    """An epoch, or any integer that grows, shows progress too, but is no step."""
    step, counters = assessment.step, assessment.rank.process.counters
    if step and _is_epoch(step):
        inner = (c for c in counters if c.loop_variable and merit_of(c.name) >= Merit.INDEX)
        step = next((each for each in inner if not _is_epoch(each)), None)
    if step is None or not (step.rose or (step.loop_variable and step.changed_at > NEVER)):
        return None
    if not (step.loop_variable or is_named_step(step.name)):
        return None
    epoch = next((each.value for each in counters if _is_epoch(each)), None)
    return _Reading(step.changed_at, (step.function, step.name), step.value, epoch)


def _is_epoch(counter: LoopCounter) -> bool:
    return counter.loop_variable and "epoch" in counter.name and not is_named_step(counter.name)
