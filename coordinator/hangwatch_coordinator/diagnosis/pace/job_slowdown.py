"""Decides whether a job has slowed as a whole, from its windows of training.

It has if its rate is well below an earlier level, and each step computes no longer than it did.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.pace.gaps import sampling_error
from hangwatch_coordinator.diagnosis.pace.parts import StepUse, Use
from hangwatch_coordinator.diagnosis.pace.rate_changes import find_levels
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.findings import JobSlowdown
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.model.timing import StepTime

CAUSE_OF_WAIT: dict[Use, Cause] = {
    StepUse.DATA: Cause.DATALOADER,
    StepUse.IO: Cause.IO,
    StepUse.PEERS: Cause.COMMUNICATION,
}


class Window(NamedTuple):
    """The sums over some of a job's time within its steps."""

    start_s: float
    seconds: float
    calls: float
    samples: float
    steps: float
    stepped_s: float
    """Those of its seconds in which the steps were counted."""
    waits: dict[tuple[Cause, Stack], float]
    """Its seconds of waiting, by their causes and stacks."""

    @classmethod
    def total(cls, windows: Sequence["Window"]) -> "Window":
        waits: dict[tuple[Cause, Stack], float] = defaultdict(float)
        for window in windows:
            for key, seconds in window.waits.items():
                waits[key] += seconds
        seconds, calls, samples, steps, stepped_s = (
            sum(column) for column in zip(*(each[1:6] for each in windows), strict=True)
        )
        return cls(windows[0].start_s, seconds, calls, samples, steps, stepped_s, waits)

    @property
    def rate(self) -> float:
        return self.calls / self.seconds

    @property
    def waiting(self) -> float:
        return min(1.0, sum(self.waits.values()) / self.seconds)

    @property
    def work_s(self) -> float:
        """The seconds for each call that were no waiting."""
        return (1 - self.waiting) / self.rate

    def step_time(self, place: str) -> StepTime:
        at_line_s = sum(s for (_, stack), s in self.waits.items() if place_of(stack) == place)
        steps_per_s = self.steps / self.stepped_s if self.steps else None
        return StepTime(
            self.seconds, self.rate, self.waiting, at_line_s / self.seconds, steps_per_s
        )


def find_job_slowdown(job: Job, thresholds: Thresholds) -> JobSlowdown | None:
    """Return the job's fall as a finding, unless it is below --slow-above."""
    fall = job.timing.fall
    lost = 1 - fall.after.calls_per_second / fall.before.calls_per_second if fall else 0.0
    if fall is None or 100 * lost < thresholds.slow_above_percent:
        return None
    return JobSlowdown(
        kind=Kind.SLOW,
        cause=fall.cause,
        confidence=Confidence.LIKELY,
        culprits=(),
        since=fall.since,
        lost=lost,
        measured_at=fall.measured_at,
        fall=fall,
    )


def find_fall(windows: Sequence[Window]) -> tuple[Window, float] | None:
    """Return the latest level from which the last windows have fallen, and when they left it."""
    recent = windows[-limits.SLOW_WINDOWS :]
    present, fastest = Window.total(recent), max(each.rate for each in recent)
    for level in reversed(find_levels([each.rate for each in windows])):
        if len(level) < limits.USUAL_WINDOWS or level.stop > len(windows) - len(recent):
            continue
        usual = Window.total(windows[level.start : level.stop])
        has_fallen = fastest <= (1 - limits.JOB_SLOW_FROM) * usual.rate
        # All windows since count for the work, or else some few would pass by chance in the end.
        work = Window.total(windows[level.stop :]).work_s
        if has_fallen and work <= limits.SAME_WORK * usual.work_s and _waits_more(usual, present):
            return usual, windows[level.stop].start_s
    return None


def has_recovered(usual: Window, windows: Sequence[Window]) -> bool:
    """Return whether the last windows are near the usual rate, or wait no longer for each call."""
    recent = windows[-limits.RECOVERED_WINDOWS :]
    present, least = Window.total(recent), limits.JOB_SLOW_FROM / 2
    extra_waiting = present.waiting - usual.waiting * present.rate / usual.rate
    return min(each.rate for each in recent) > (1 - least) * usual.rate or extra_waiting < least


def grown_wait(usual: Window, present: Window) -> tuple[Cause, Stack]:
    """Return the cause and a stack of the line whose waiting for each call has grown most."""
    grown: dict[tuple[Cause, str], float] = defaultdict(float)
    for window, sign in ((present, 1), (usual, -1)):
        for (cause, stack), seconds in window.waits.items():
            grown[cause, place_of(stack)] += sign * seconds / window.calls
    return max(present.waits, key=lambda e: (grown[e[0], place_of(e[1])], present.waits[e]))


def place_of(stack: Stack) -> str:
    return stack.user_frame.place if stack.user_frame else ""


def _waits_more(usual: Window, present: Window) -> bool:
    """Return whether the share of waiting has surely grown."""
    error = sampling_error((usual.waiting, present.waiting), (usual.samples, present.samples))
    return present.waiting - usual.waiting > limits.INCIDENT_ERRORS * error
