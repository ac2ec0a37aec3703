"""Counts a job's steps across its epochs, and measures their rate."""

import math
from collections import deque
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.pace.steps import StepReading
from hangwatch_coordinator.model.assessment import Assessment, StepKey
from hangwatch_coordinator.model.evidence import NEVER, SURVEYED_RANKS, LoopCounter
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.terms import State
from hangwatch_proto.counter_names import Merit, is_named_epoch, is_named_step, merit_of


class _Reading(NamedTuple):
    """One value of a step counter, with the epoch if the job counts that too."""

    key: StepKey
    value: int
    epoch: int | None
    changed_at: float
    read_at: float


class _Point(NamedTuple):
    """Where the job was at one moment: after how many epochs, and at which value of its counter."""

    at: float
    epochs: int
    value: int


class Advance(NamedTuple):
    """Some steps, and the moments between which they were taken."""

    from_at: float
    to_at: float
    steps: int


class StepMeter:
    """Follows the job's step counter, whichever that is at the time."""

    def __init__(self) -> None:
        self.seen = 0
        """The steps that were seen being taken."""
        self.steps_per_second: float | None = None
        self.read_at = NEVER
        self._counter: _FollowedCounter | None = None
        self._highest: _FollowedCounter | None = None
        """The counter with the most steps, since a final evaluation has a counter of its own."""

    def taken_since(self, trains_since: float) -> int:
        """Return the total without the steps of a run from whose checkpoint the job counts on."""
        return self._highest.taken_since(trains_since) if self._highest else 0

    def follow(self, diagnosis: Diagnosis) -> Advance | None:
        """Bring the figures up to date, and return the steps that are new."""
        if diagnosis.state is State.SUSPENDED and self._counter:
            self.steps_per_second = None
            self._counter.restart_rate(after=diagnosis.now)
            return None
        readings = filter(None, map(_reading, diagnosis.assessments[:SURVEYED_RANKS]))
        new = max(readings, key=lambda each: (each.changed_at, each.read_at), default=None)
        if new is None:
            return None
        if self._counter is None or self._counter.last.key != new.key:
            self._counter = _FollowedCounter(new)
        advance = self._counter.take(new)
        self.seen += advance.steps if advance else 0
        self._highest = max(self._counter, self._highest or self._counter, key=lambda c: c.total)
        if (rate := self._counter.rate()) is not None:
            self.steps_per_second, self.read_at = rate, self._counter.last.read_at
        return advance


class _FollowedCounter:
    """The readings of one counter, which may start again with each epoch."""

    def __init__(self, first: _Reading) -> None:
        self.last = first
        # A job that is first seen in epoch 1 most likely counts from there.
        self._epochs = 0 if first.epoch == 1 else first.epoch or 0
        self._points = deque([_Point(first.changed_at, self._epochs, first.value)])
        self._rate_after = NEVER
        self._highest, self._restarts = first.value, 0
        self._longest_epoch = math.inf
        """An epoch has at most so many steps, going by the times at which it started again."""
        self._steps_in_epochs, self._seconds_in_epochs = 0, 0.0
        self._first = self._points[0]._replace(at=first.read_at)
        self._told = first.changed_at, self.total
        """The moment and the total up to which its steps have been returned as new."""

    @property
    def total(self) -> int:
        return self._epochs * self._epoch_length + self.last.value

    def taken_since(self, trains_since: float) -> int:
        """Return the total, less the first reading if the job had not trained for long enough."""
        first, before = self._first, self._first.epochs * self._epoch_length + self._first.value
        seen, seen_s = self.total - before, self.last.changed_at - first.at
        could_have = limits.STEP_SKEW + 2 * (first.at - trains_since) * seen / max(seen_s, 1.0)
        return self.total if before <= could_have else seen

    def take(self, new: _Reading) -> Advance | None:
        last = self.last
        is_skew = last.value - limits.STEP_SKEW <= new.value <= last.value
        if new.changed_at <= last.changed_at or (is_skew and new.epoch == last.epoch):
            self.last = last._replace(read_at=max(last.read_at, new.read_at))
            return None
        epochs = 0 if new.epoch is None or last.epoch is None else max(0, new.epoch - last.epoch)
        if new.value < last.value - limits.STEP_SKEW or (self._restarts and epochs):
            epochs = max(1, epochs)
            self._note_restart(new, epochs)
        elif not epochs:
            self._steps_in_epochs += new.value - last.value
            self._seconds_in_epochs += new.changed_at - last.changed_at
        self.last, self._epochs = new, self._epochs + epochs
        self._highest = max(self._highest, new.value)
        points, oldest_at = self._points, new.changed_at - limits.RATE_WINDOW_S
        if new.changed_at > self._rate_after:
            points.append(_Point(new.changed_at, self._epochs, new.value))
        while len(points) > limits.RATE_READINGS and points[1].at < oldest_at:
            points.popleft()
        then, told = self._told
        self._told = new.changed_at, max(told, self.total)
        is_unbroken = then > max(NEVER, self._rate_after)
        return Advance(then, new.changed_at, max(0, self.total - told)) if is_unbroken else None

    def restart_rate(self, after: float) -> None:
        self._points.clear()
        self._rate_after = after

    def rate(self) -> float | None:
        """Return the steps a second up to the last reading, or None if they span too little time.

        The step that is under way counts only for the time by which it is overdue.
        """
        if not self._points:
            return None
        first, last = self._points[0], self._points[-1]
        steps = (last.epochs - first.epochs) * self._epoch_length + last.value - first.value
        if last.at - first.at < limits.SHORTEST_RATE_SPAN_S or steps <= 0:
            return None
        due_s = max(limits.READING_LAG_S, 2 * (last.at - first.at) / steps)
        return steps / (max(last.at, self.last.read_at - due_s) - first.at)

    @property
    def _epoch_length(self) -> int:
        """The steps in an epoch, or 0 for a counter that has never started again."""
        if not self._restarts:
            return 0
        most = 0 if self._longest_epoch == math.inf else round(self._longest_epoch)
        return max(self._highest + 1, most)

    def _note_restart(self, new: _Reading, epochs: int) -> None:
        """Narrow down the length of an epoch, whose last steps mostly fall between two readings.

        The time between the readings gives their number, unless the job paused between the epochs.
        For that case: the more epochs have been read, the nearer the highest value is to the last.
        """
        last, self._restarts = self.last, self._restarts + 1
        if self._seconds_in_epochs:
            rate = self._steps_in_epochs / self._seconds_in_epochs
            has_stood = (last.read_at - last.changed_at) * rate > limits.STEP_SKEW + rate / 2
            unseen = 0.0 if has_stood else rate * (new.changed_at - last.changed_at)
            by_time = (unseen + last.value - new.value) / epochs
            by_values = self._highest + 1 + 2 * unseen / self._restarts
            self._longest_epoch = min(self._longest_epoch, by_time, by_values)
        if new.epoch is None and new.changed_at - last.read_at > limits.SHORTEST_RATE_SPAN_S:
            self._points.clear()  # Whole epochs may have passed unseen.


def _reading(assessment: Assessment) -> _Reading | None:
    """Return a rank's count of steps. An epoch, or any other integer that grows, is none."""
    step, counters = assessment.step, assessment.rank.process.counters
    if step and _is_epoch(step):
        inner = (c for c in counters if c.loop_variable and merit_of(c.name) >= Merit.INDEX)
        step = next((each for each in inner if not _is_epoch(each)), None)
    if step is None or not (step.rose or (step.loop_variable and step.changed_at > NEVER)):
        return None
    if not (step.loop_variable or is_named_step(step.name)):
        return None
    epoch = next((each.value for each in counters if _is_epoch(each)), None)
    key, read_at = (step.function, step.name), StepReading.of(step).at
    return _Reading(key, step.value, epoch, step.changed_at, read_at)


def _is_epoch(counter: LoopCounter) -> bool:
    return counter.loop_variable and is_named_epoch(counter.name)
