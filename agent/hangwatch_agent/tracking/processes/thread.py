"""The clocks of one thread: when it last ran, worked and moved."""

from collections.abc import Collection

from hangwatch_agent.linux.kernel_view import KernelView
from hangwatch_agent.linux.readings import ThreadReading
from hangwatch_agent.stacks.source import Stack

BUSY_SHARE = 0.10
"""The share of a core from which a thread counts as working. Pollers and loggers stay below it."""
BULK_BYTES_PER_S = 8 << 10
"""The rate from which moving data counts as working."""
LONGEST_WINDOW_S = 3.0
"""Work is averaged over at most this long, so that sparse readings cannot thin it out."""

_STARVED_SHARE = 0.6
"""A thread that runs or waits for a processor for this share of the time counts as working."""
_MAX_PLACES = 64
_LATELY_S = 2.0
"""A thread that worked within this time is believed when it shows as running."""


def postponed(moment: float, gap_s: float, latest: float) -> float:
    """Return a moment moved past time that does not count. 0 means never, and stays."""
    return moment and max(moment, min(moment + gap_s, latest))


class ThreadTracker:
    """Follows one thread through its readings and stacks. watch.proto explains the moments."""

    def __init__(self, tid: int, at: float) -> None:
        self.id = tid
        self.name = ""
        self.handle = 0
        """Its `pthread_t`, by which Python knows it."""
        self.stack: Stack | None = None
        self.awaits: list[int] = []
        self.peer: int | None = None
        self.view = self._sampled_view = KernelView()
        self.ran_at = self.slept_at = at  # For all we know. `turned_at` has only runs that we saw.
        self.turned_at = self.busy_at = self.io_at = 0.0
        self.sampled_at = self.confirmed_at = self.frozen_since = self.place_since = 0.0
        self.observed_at = at
        self._places: dict[Stack, float] = {}
        self._last: ThreadReading | None = None

    @property
    def ran_since_sample(self) -> bool:
        return self.ran_at > self.sampled_at

    @property
    def has_changed_since_sample(self) -> bool:
        """Whether it has worked since its stack was taken, or now sleeps on something else."""
        return max(self.busy_at, self.io_at) > self.sampled_at or self.view != self._sampled_view

    def observe(self, reading: ThreadReading, at: float, *, is_continuous: bool = True) -> None:
        """Take in a reading. It is not continuous if the thread was left unread for a time."""
        last, elapsed = self._last, at - self.observed_at
        self._last, self.observed_at = reading, at
        # A poller is sometimes caught awake; where it usually sleeps says more.
        if reading.view and (reading.view.state != "R" or self.busy_at > at - _LATELY_S):
            self.view = reading.view
        if last is None or elapsed <= 0:
            return
        if reading.schedule != last.schedule or (reading.view and reading.view.state == "R"):
            self.ran_at = self.turned_at = at
        window = min(elapsed, LONGEST_WINDOW_S) if is_continuous else elapsed
        run_s = reading.schedule.run_s - last.schedule.run_s
        # On a crowded machine a working thread gets little CPU, but it keeps asking for more.
        wanted_s = run_s + reading.schedule.queued_s - last.schedule.queued_s
        if run_s >= BUSY_SHARE * window or wanted_s >= _STARVED_SHARE * window:
            self.busy_at = at
        if wanted_s < _STARVED_SHARE * elapsed:
            self.slept_at = at
        if last.io_bytes and reading.io_bytes - last.io_bytes >= BULK_BYTES_PER_S * window:
            self.io_at = at
        if self.stack is not None and not self.ran_since_sample:
            # It has not run since before the sample, so the stack was the same then and is now.
            self.confirmed_at = at
            if self.ran_at < max(self.frozen_since, self.place_since):
                self.frozen_since = min(self.frozen_since, self.ran_at)
                self.place_since = self._places[self.stack] = min(self.place_since, self.ran_at)

    def assume_any_of(self, candidates: Collection["ThreadTracker"], io_at: float) -> None:
        """Credit a Python thread whose id is unknown with whatever any candidate has done."""
        self.ran_at = max([self.ran_at, *(thread.ran_at for thread in candidates)])
        self.busy_at = max([self.busy_at, *(thread.busy_at for thread in candidates)])
        self.io_at = max(self.io_at, min(io_at, self.ran_at))

    def take(self, stack: Stack, at: float, *, counters_changed: bool = False) -> None:
        if stack != self.stack or counters_changed:
            self.frozen_since = at
        if len(self._places) > _MAX_PLACES:
            self._places.clear()
        self.place_since = self._places.setdefault(stack, at)
        self.stack, self.sampled_at, self.confirmed_at = stack, at, at
        self._sampled_view = self.view

    def forget_places(self) -> None:
        """Forget its earlier stacks: after real work, a return to an old line is not polling."""
        self._places.clear()

    def discount(self, gap_s: float, until: float) -> None:
        """Take a suspension out of how long it has stood still. Its stack stays as old as it is."""
        self.ran_at = postponed(self.ran_at, gap_s, until)
        self.slept_at = postponed(self.slept_at, gap_s, until)
        self.busy_at = postponed(self.busy_at, gap_s, until)
        self.io_at = postponed(self.io_at, gap_s, until)
        self.frozen_since = postponed(self.frozen_since, gap_s, until)
        self.place_since = postponed(self.place_since, gap_s, until)
        self._places = {stack: postponed(at, gap_s, until) for stack, at in self._places.items()}
