"""Keeps the evidence on whether a job has slowed as a whole."""

from collections import defaultdict
from collections.abc import Sequence

from hangwatch_coordinator.catalog.phases import is_in_torchs_loader
from hangwatch_coordinator.diagnosis.pace import job_slowdown, limits
from hangwatch_coordinator.diagnosis.pace.job_slowdown import CAUSE_OF_WAIT, Window
from hangwatch_coordinator.diagnosis.pace.parts import StepUse, TrainingLoop
from hangwatch_coordinator.diagnosis.pace.rate_changes import spare_rates
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import Cause
from hangwatch_coordinator.model.time_spent import Part
from hangwatch_coordinator.model.timing import PaceFall, RankTime
from hangwatch_coordinator.tracking.pace.call_rate import CallRate
from hangwatch_coordinator.tracking.pace.ledger import Block

_KEPT_WINDOWS = 64


class SlowJobWatch:
    """Gathers a job's settled seconds into windows of training, and follows their rate."""

    def __init__(
        self, started_at: float, calls: CallRate, steps: CallRate, loop: TrainingLoop
    ) -> None:
        self.fall: PaceFall | None = None
        self._started_at, self._calls, self._steps, self._loop = started_at, calls, steps, loop
        self._windows: list[Window] = []
        self._unfinished: list[Window] = []
        self._usual: tuple[Window, float] | None = None
        """The level from which the job has fallen, and its age when it did."""
        self._gpus_full_at = self._gpu_memory_grew_at = NEVER
        self._gpu_bytes = 0

    def note_gpus(self, times: Sequence[RankTime], peak_bytes: int, now: float) -> None:
        """Note when all GPUs are busy, and when the job takes more of their memory.

        While they are busy, a host waits for its GPU even in a `write`. More memory is the only
        sign of a larger batch that a GPU with room to spare computes in the same time.
        """
        if peak_bytes > limits.SAME_GPU_MEMORY * self._gpu_bytes:
            self._gpu_bytes, self._gpu_memory_grew_at = peak_bytes, now
        if times and all(each.gpu and each.gpu.busy >= limits.FULL_GPU for each in times):
            self._gpus_full_at = now

    def follow(self, blocks: Sequence[Block], step_s: float, *, has_laggards: bool) -> None:
        """Take in newly settled blocks. A job that waits for some ranks is not slow as a whole."""
        for block in blocks:
            if window := self._window_of(block):
                self._unfinished.append(window)
                whole = Window.total(self._unfinished)
                is_long = whole.seconds >= limits.WINDOW_STEPS * step_s
                if is_long and whole.calls >= limits.RATE_CALLS:
                    self._unfinished = []
                    self._add(whole, block.end_s, has_laggards or block.has_late_ranks)
                else:
                    self._unfinished = [whole]

    def _window_of(self, block: Block) -> Window | None:
        start_s, end_s, seconds = block.start_s, block.end_s, block.seconds
        in_steps_s, length_s = sum(seconds[use] for use in StepUse), end_s - start_s
        between = self._started_at + start_s, self._started_at + end_s
        steps = self._steps.count_between(*between)
        calls = self._calls.count_between(*between) if self._calls.has_rates else steps
        if (
            calls is None
            or not block.samples
            or in_steps_s <= limits.WINDOW_TRAINING * length_s
            or seconds[Part.EVALUATION] >= limits.WINDOW_EVALUATING * length_s
        ):
            return None
        waits: dict[tuple[Cause, Stack], float] = defaultdict(float)
        for (use, stack), amount in block.stacks.items():
            if (cause := CAUSE_OF_WAIT.get(use)) and not self._loop.goes_with_a_pause(stack):
                waits[cause, stack] += amount
        samples, stepped_s = (
            block.samples * in_steps_s / length_s,
            0.0 if steps is None else in_steps_s,
        )
        return Window(start_s, in_steps_s, calls, samples, steps or 0.0, stepped_s, waits)

    def _add(self, window: Window, end_s: float, has_laggards: bool) -> None:
        windows = self._windows
        windows.append(window)
        if len(windows) > _KEPT_WINDOWS:
            del windows[spare_rates([each.rate for each in windows])]
        if self._usual and job_slowdown.has_recovered(self._usual[0], windows):
            self._usual = self.fall = None
        elif usual := self._usual or job_slowdown.find_fall(windows):
            self._measure(*usual, end_s, has_laggards)

    def _measure(self, usual: Window, since_s: float, end_s: float, has_laggards: bool) -> None:
        """Set the fall's figures, if they are new or have changed by enough to be told."""
        recent = self._windows[-limits.SLOW_WINDOWS :]
        present, shown = Window.total(recent), self.fall
        if max(each.rate for each in recent) > (1 - limits.JOB_SLOW_FROM) * usual.rate:
            return
        since, at = self._started_at + since_s, self._started_at + end_s
        # The windows date the fall only to within one or two of them.
        if not shown and self._gpu_memory_grew_at > since - 2 * recent[-1].seconds:
            return
        change = abs(shown.after.calls_per_second - present.rate) / usual.rate if shown else 1.0
        if present.waits and change >= limits.CHANGED_LOSS:
            cause, stack = job_slowdown.grown_wait(usual, present)
            if cause is Cause.COMMUNICATION and has_laggards:
                return
            are_gpus_full = self._gpus_full_at > self._started_at + present.start_s
            if are_gpus_full and not is_in_torchs_loader(stack):
                return
            self._usual = usual, since_s
            before, after = (e.step_time(job_slowdown.place_of(stack)) for e in (usual, present))
            self.fall = PaceFall(since, since_s, at, before, after, cause, stack)
