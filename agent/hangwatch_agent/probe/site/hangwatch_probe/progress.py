"""Takes the routine readings of a rank, and decides when to send them to the agent."""

from __future__ import annotations

from time import monotonic, thread_time

from . import failures, groups
from .crashes import CrashStacks
from .dump import dump
from .files import ExitFile
from .frames import NoSingleGil, can_be_read
from .local_values import LocalsReader
from .marks import Marks
from .record import RecordReader
from .steps import StepReader
from .support import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .frames import Outline, Place

READING_S = 0.2
_WHILE_MOVING, _WHILE_STANDING = (0.5, 1.4), (1.0, 1.2)
"""The range of the gaps between readings, as multiples of that. At a fixed rate they could keep
meeting the same part of a step.
"""
_SETTLED_AFTER_S = 30.0
"""After training for this long, a rank's counts and steps are read with only every second sample.

They cost twice what the stack does. By then the steps that go unseen are under 2% of the run's.
"""
_MOST_STEPS_BETWEEN_READINGS = 4
"""A rank with quicker steps is not read less often, or its marks would seldom match its peers'."""
_MAX_CPU_SHARE = 0.01
"""With thousands of groups or members, readings are spaced out to cost no more than this."""
_MESSAGE_S, _STEADY_MESSAGE_S = 1, 3
"""Messages go at multiples of this on the node's clock, so that all ranks tell of one moment."""
_STEADY_CHANGES = 50
"""After this many changes of its counts, a rank that is in no standstill tells less often.

That is about 10 s, in which the coordinator learns the job's first rate of calls.
"""
_STANDSTILL_READINGS = 2
"""The start of a standstill is told at once, after this many equal readings."""
_FAST_SAMPLE_S = 0.025
_SHORTEST_SAMPLE_GAP_S, _SAMPLE_GAP_SHARE = 0.05, 0.01
"""The steps after a run's last sample go uncounted. So samples are about this share of the time
since the first step apart, but no closer than this many seconds.
"""
_MAX_SAMPLING_SHARE = 0.004
"""Those closer samples are spaced out to cost no more than this, as beside many threads."""


class Progress:
    """Reads the counts of calls, the sampled stack and the steps, and makes messages of them."""

    def __init__(self, records: RecordReader, exit_file: ExitFile, crashes: CrashStacks) -> None:
        self._records, self._exit_file, self._crashes = records, exit_file, crashes
        self._steps, self._marks = StepReader(), Marks()
        self._sampled: list[Place] = []
        """The stack of a sample that has just been taken."""
        self._locals: LocalsReader | None = None
        self._reading_at = self._sample_at = self._message_at = 0.0
        self._fast_until = self._reading_cost_s = self._first_call_at = self._written_at = 0.0
        self._is_settled = False

    @property
    def due_at(self) -> float:
        return min(self._reading_at, self._sample_at)

    def open(self) -> None:
        """Get ready to read locals. A process that no agent visits never opens its memory."""
        if self._locals is None:
            try:
                self._locals = LocalsReader()
            except Exception as error:
                failures.note("locals", error, is_final=True)

    def close(self) -> None:
        if self._locals:
            self._locals.close()

    def add_follower(self, *, is_first: bool) -> None:
        """Plan an agent's first message for later, as one reading cannot show unfinished calls."""
        if is_first:
            self._records.restart_counting()  # When the counts last changed is unknown by now.
        self._records.sampler.restart_numbering()
        self._message_at = monotonic() + 2 * READING_S

    def sample_fast(self, seconds: int) -> None:
        self._sample_at = monotonic()
        self._fast_until = max(self._fast_until, self._sample_at + seconds)
        self._message_at = min(self._message_at, self._sample_at + _MESSAGE_S)

    def read_if_due(self) -> bool:
        """Take the sample and the reading that are due, and return whether to tell of them."""
        now = monotonic()
        if now < self.due_at:
            return False
        late_s, is_reading = now - self.due_at, now >= self._reading_at
        jitter = now * 1e6 % 1  # Nanoseconds are random enough.
        began = 0.0 if self._is_settled else thread_time()
        if self._is_settled and not is_reading:
            failures.noting("samples and steps", self._records.sampler.sample, late_s)
        elif not failures.noting("samples and steps", self._sample, late_s):
            quietly(self._crashes.check_file)
        cost_s = began and thread_time() - began  # Only close samples need to know it.
        is_news = is_reading and self._read_counts(jitter)
        sampled, self._sampled = self._sampled, []
        if is_reading:
            self._marks.take(sampled, self._steps.present, self._records.counter.numbered)
        gap_s = self._sample_gap_s(now, cost_s)
        if gap_s < READING_S:
            self._sample_at = now + gap_s * (0.5 + jitter)
        elif is_reading and self._is_settled:
            self._sample_at = (now + self._reading_at) / 2
        else:
            self._sample_at = self._reading_at
        return is_news or now >= self._message_at

    def read_for_question(self) -> None:
        """Read all but a sample, which would lean towards the moments at which agents ask."""
        failures.noting("steps", self._read_steps, self._records.sampler.copier.outline())
        self._read_counts(0.5)

    def read_last_steps(self) -> None:
        """Read the script's globals once more as the process exits. Its functions have returned."""
        failures.noting("steps", self._read_steps, ([], []))
        failures.noting("steps", self._write_steps, monotonic())

    def message(self) -> dict[str, Any]:
        """Return all that has been read, but for the samples."""
        counter = self._records.counter
        return {
            "identity": quietly(groups.identity),
            "counts": counter.message(),
            "calls_error": counter.error,
            "steps": self._steps.message(),
            **failures.message(),
        }

    def samples_message(self) -> dict[str, Any]:
        """Return what only followers get: the samples, and how soon the next message comes."""
        now, counter, sampler = monotonic(), self._records.counter, self._records.sampler
        is_steady = counter.changes >= _STEADY_CHANGES and now >= self._fast_until
        is_steady &= counter.equal_readings < _STANDSTILL_READINGS
        gap_s = _STEADY_MESSAGE_S if is_steady else _MESSAGE_S
        self._message_at = (now // gap_s + 1) * gap_s
        next_s = max(self._message_at, self._reading_at) - now
        return {
            "samples": sampler.message(),
            "next_s": round(next_s, 2),
            "trains_unwrapped": self._records.model_use.trains_unwrapped,
            **self._marks.message(),
        }

    def dump(self) -> dict[str, Any] | None:
        """Return all threads with their locals, or None if they cannot be read."""
        threads = self._records.main_thread, self._records.sampler.thread
        return failures.noting("dumps", dump, self._locals, *threads) if self._locals else None

    def _sample(self, late_s: float) -> bool:
        sampled = self._records.sampler.sample(late_s)
        if not sampled[0] and not can_be_read():
            failures.note("stacks", NoSingleGil(), is_final=True)
        self._records.model_use.note(sampled[0])
        is_written = self._read_steps(sampled)
        self._sampled = sampled[0]
        return is_written

    def _read_steps(self, sampled: Outline) -> bool:
        """Return whether the steps went into the exit file, which shows that it is open.

        Those of a long run go there less often, since its last few hardly count.
        """
        if not self._steps.read(self._locals, self._records.sampler.copier, sampled):
            return False
        now = monotonic()
        settled_s = now - (self._steps.first_rose_at or now) - _SETTLED_AFTER_S
        return now - self._written_at >= _SAMPLE_GAP_SHARE * settled_s and self._write_steps(now)

    def _write_steps(self, now: float) -> bool:
        self._written_at = now
        message = {"steps": self._steps.message(), "now": int(1000 * now)}
        return self._exit_file.replace_head(message)

    def _sample_gap_s(self, now: float, cost_s: float) -> float:
        if now < self._fast_until:
            return _FAST_SAMPLE_S
        if self._steps.first_rose_at and not self._records.counter.equal_readings:
            wanted_s = _SAMPLE_GAP_SHARE * (now - self._steps.first_rose_at)
            return max(_SHORTEST_SAMPLE_GAP_S, wanted_s, cost_s / _MAX_SAMPLING_SHARE)
        return READING_S

    def _read_counts(self, jitter: float) -> bool:
        """Return whether a standstill has just begun or ended."""
        counter, began = self._records.counter, thread_time()
        had_stood = counter.equal_readings >= _STANDSTILL_READINGS
        counter.read()
        cost_s, self._reading_cost_s = self._reading_cost_s, thread_time() - began
        cost_s = min(cost_s, self._reading_cost_s)  # One slow reading shows no lasting cost.
        least, most = _WHILE_STANDING if counter.equal_readings else _WHILE_MOVING
        now = monotonic()
        self._first_call_at = self._first_call_at or (now if counter.changes else 0.0)
        self._is_settled = (
            0 < max(self._first_call_at, self._steps.first_rose_at) < now - _SETTLED_AFTER_S
            and self._steps.stride <= _MOST_STEPS_BETWEEN_READINGS
            and not 0 < counter.equal_readings < _STANDSTILL_READINGS
        )
        usual_s = max(READING_S * (2 if self._is_settled else 1), cost_s / _MAX_CPU_SHARE)
        self._reading_at = now + (least + (most - least) * jitter) * usual_s
        return counter.equal_readings == _STANDSTILL_READINGS or (
            had_stood and not counter.equal_readings
        )
