"""What one probe has said so far."""

import contextlib
import json
import logging
import math
from collections import deque
from functools import lru_cache, partial
from typing import Any, NamedTuple

from hangwatch_agent.base.frames import RawFrame, RawThread, Sample
from hangwatch_agent.probe import values
from hangwatch_agent.probe.records import Record, TooLarge, decode_record
from hangwatch_agent.probe.stack_messages import SampleDecoder, decode_dump
from hangwatch_proto import limits
from hangwatch_proto.formats.values import JUNK

log = logging.getLogger(__name__)

_MAX_TEXT_CHARS = 12_200
_MAX_ERROR_NUMBER = 255
_MAX_STEPS = 12
_KEPT_PAUSES = 64
_KEPT_SAMPLES = 1024
_KEPT_BATCHES = 16
_MAX_FAILURES = 32
_OVERDUE_S = 1.0
"""A probe is silent once a message that it owes is this late."""
_CLOCK_SLACK_S = 0.02
"""The offset of a probe's clock is corrected only by more than this, so that moments stay put."""
_START_UP_CHANGES = 10
"""A job's first few calls are those of its start-up, which says nothing of its steps."""


class Raised(NamedTuple):
    """An exception in a rank."""

    text: str
    frames: list[RawFrame]
    at: float
    uncaught: bool
    cause: "Raised | None" = None
    """The first of the exceptions that led to it."""
    raised_by: tuple[int, ...] | None = None
    """If a library has passed it on from other ranks, those of them that are known."""
    error_number: int = 0


class Counts(NamedTuple):
    """How many calls a rank has made, and since when that has been so."""

    issued: int
    finished: int
    changes: int
    """How often the probe has seen them change."""
    since: float
    """The first reading with these numbers."""
    read_at: float
    timeout_s: float = 0.0
    """After how long torch gives up on a call of the groups that were used last. 0 if unknown."""

    @property
    def changed_at(self) -> float:
        """When they last changed, or 0 if they were never seen to."""
        return self.since if self.changes else 0.0

    @property
    def still_s(self) -> float:
        return self.read_at - self.since


class Pause(NamedTuple):
    """A time for which a rank's counts stood still, and after which they moved again."""

    ended_at: float
    length_s: float


class Step(NamedTuple):
    """An integer that may count a rank's steps, as the probe has read it.

    It stays for some seconds after its function has returned, with its last `read_at`.
    """

    function: str
    """For a global of the script "<module>", and for a trainer's own count "<trainer>"."""
    name: str
    value: int
    changed_at: float
    """The first reading with this value. 0 if it was never seen to change."""
    read_at: float


class Marks(NamedTuple):
    """How many calls a rank had made at its last few samples. watch.proto explains them."""

    taken: tuple[tuple[int, int, float], ...] = ()
    """The key, the count and the moment of each."""
    steps: tuple[tuple[str, int], ...] = ()
    total: int = 0


class Dump(NamedTuple):
    """All of a process's Python threads at one moment, with the main one first."""

    threads: list[RawThread]
    """Empty if the probe could not read them, and py-spy has to."""
    at: float


class SampleBatch(NamedTuple):
    """The samples of one message, and when it came."""

    ended_at: float
    samples: list[Sample]


class RecordAnswer(NamedTuple):
    """A record, or the reason why there is none."""

    record: Record | None
    error: str
    at: float
    counts: Counts | None
    """As they were when the record was read."""


class ProbeFacts:
    """Holds the latest of each thing that a probe has said.

    Each field is replaced whole, so that another thread may read it. Moments are on our clock.
    """

    def __init__(self) -> None:
        self.identity: tuple[int, int] | None = None
        """Rank and world size."""
        self.counts: Counts | None = None
        self.calls_error = ""
        """Why some of the rank's calls are not recorded or not counted."""
        self.pauses: deque[Pause] = deque(maxlen=_KEPT_PAUSES)
        """For the reader to take away."""
        self.batches: deque[SampleBatch] = deque(maxlen=_KEPT_BATCHES)
        """All samples, with those of start-up. For the reader to take away."""
        self.sampled_thread = 0
        """The handle of the thread that is sampled, or 0 for the main one."""
        self.steps: tuple[Step, ...] = ()
        self.marks, self.trains_unwrapped = Marks(), False
        self.dump: Dump | None = None
        self.uncaught: Raised | None = None
        self.handling: Raised | None = None
        self.answer: RecordAnswer | None = None
        self.failures: dict[str, bool] = {}
        """What the probe has failed to read, and whether that has lasted."""
        self._samples: deque[Sample] = deque(maxlen=_KEPT_SAMPLES)
        self._decoder = SampleDecoder()
        self._promised_at = self._asked_at = self._clock_offset_s = math.inf
        self._steps_told_ms = 0

    def take(self, line: bytes, now: float) -> None:
        """Take in one message. Junk is ignored, since everything works without the probe."""
        with contextlib.suppress(*JUNK):
            message = json.loads(line)
            self._asked_at = math.inf
            if "now" in message:
                self._set_clock(message["now"], now)
            if "next_s" in message:
                self._promised_at = now + values.seconds(message["next_s"])
            if message.get("identity"):
                rank, world_size = message["identity"]
                world_size = values.number(world_size, limits.WORLD_SIZE + 1)
                self.identity = values.number(rank, world_size), world_size
            if message.get("counts"):
                self._take_counts(message["counts"], now)
            if "calls_error" in message:
                self.calls_error = values.name(message["calls_error"])
            if "steps" in message:
                self._take_steps(message["steps"], message["now"], now)
            if "failures" in message:
                self._take_failures(message["failures"])
            if "dump" in message:
                self._take_dump(message["dump"], now)
            if "samples" in message:
                self._take_samples(message["samples"], now)
            if "trains_unwrapped" in message:
                self.trains_unwrapped = bool(message["trains_unwrapped"])
            if "marks" in message:
                self._take_marks(message["marks"], now)
            if message.get("uncaught"):
                at = self._moment(message["now"], now) if "now" in message else now
                self.uncaught = _raised(message["uncaught"], at, uncaught=True)
            if "handling" in message:
                handling = message["handling"]
                self.handling = _raised(handling, now, uncaught=False) if handling else None
            if "record_error" in message:
                self.refuse_record(values.name(message["record_error"]), now)
            elif "record" in message:
                self._take_record(message["record"], now)

    @property
    def has_samples(self) -> bool:
        return bool(self._samples)

    def take_samples(self) -> list[Sample]:
        """Return the samples since the last call, in order.

        Those of start-up are left out, and so are those of a thread that is no longer sampled.
        """
        samples = self._samples
        return [samples.popleft() for _ in range(len(samples))]

    def expect_answer(self, now: float) -> None:
        self._asked_at = min(self._asked_at, now)

    def is_silent(self, now: float) -> bool:
        """Return whether a message is overdue, as when the rank is stopped or holds the GIL."""
        return now > min(self._promised_at, self._asked_at) + _OVERDUE_S

    def refuse_record(self, reason: str, now: float) -> None:
        self.answer = RecordAnswer(None, reason, now, self.counts)

    def _take_counts(self, fields: dict[str, Any], now: float) -> None:
        """Keep a standstill's start, so that a message that is read late cannot lengthen it."""
        issued, changes = values.number(fields["issued"]), values.number(fields["changes"])
        finished = min(issued, max(0, int(fields["finished"])))
        still_s, paused_s = values.seconds(fields["still_s"]), values.seconds(fields["paused_s"])
        last = self.counts
        is_same = last and (last.issued, last.changes) == (issued, changes)
        since = last.since if last and is_same else max(0.0, now - still_s)
        if last and not is_same and paused_s:
            self.pauses.append(Pause(since, paused_s))
        read_at, timeout_s = min(now, since + still_s), values.seconds(fields.get("timeout_s", 0))
        self.counts = Counts(issued, finished, changes, since, read_at, timeout_s)

    def _set_clock(self, probes_ms: Any, now: float) -> None:
        """Learn from the fastest message how far its clock is offset, as a container's may be."""
        offset_s = now - values.number(probes_ms) / 1000
        if offset_s < self._clock_offset_s - _CLOCK_SLACK_S:
            self._clock_offset_s = offset_s

    def _moment(self, probes_ms: Any, now: float) -> float:
        """Return a moment of the probe's on our clock. 0 stays 0."""
        at = values.number(probes_ms) / 1000 + self._clock_offset_s
        return min(now, max(0.0, at)) if probes_ms else 0.0

    def _take_steps(self, rows: list[Any], told_ms: int, now: float) -> None:
        """Keep the newest steps. The socket and the exit file may bring them in either order."""
        moment = partial(self._moment, now=now)
        if told_ms >= self._steps_told_ms:
            self._steps_told_ms = told_ms
            self.steps = tuple(
                Step(values.name(function), values.name(name), value, moment(changed), moment(read))
                for function, name, value, changed, read in rows[:_MAX_STEPS]
                if type(value) is int and abs(value) < 1 << 63
            )

    def _take_marks(self, fields: dict[str, Any], now: float) -> None:
        new = [
            (values.number(key, 1 << 32), values.number(issued), self._moment(at_ms, now))
            for key, issued, at_ms in fields["taken"][-limits.MARKS_PER_RANK :]
        ]
        steps = [
            (values.name(name), value)
            for name, value in list(fields["steps"].items())[:_MAX_STEPS]
            if type(value) is int and abs(value) < 1 << 63
        ]
        taken = (*self.marks.taken, *new)[-limits.MARKS_PER_RANK :]
        self.marks = Marks(taken, tuple(steps), self.marks.total + len(new))

    def _take_failures(self, failures: dict[str, Any]) -> None:
        found = {values.name(text): bool(lasts) for text, lasts in failures.items()}
        found = dict(list(found.items())[:_MAX_FAILURES])
        for text, lasts in found.items() - self.failures.items():
            _log_failure(text, lasts)
        self.failures = found

    def _take_dump(self, fields: Any, now: float) -> None:
        threads: list[RawThread] = []
        with contextlib.suppress(*JUNK):
            threads = decode_dump(fields, self.dump.threads if self.dump else [])
        self.dump = Dump(threads, now)

    def _take_samples(self, fields: dict[str, Any], now: float) -> None:
        if samples := self._decoder.decode(fields):
            self.batches.append(SampleBatch(now, samples))
        if (thread := values.number(fields["thread"], 1 << 64)) != self.sampled_thread:
            self._samples, self.sampled_thread = deque(maxlen=_KEPT_SAMPLES), thread
        changes = self.counts.changes if self.counts else 0
        if changes >= _START_UP_CHANGES or (not changes and any(s.changed_at for s in self.steps)):
            self._samples.extend(samples)

    def _take_record(self, fields: Any, now: float) -> None:
        try:
            self.answer = RecordAnswer(decode_record(fields), "", now, self.counts)
        except TooLarge as error:
            self.refuse_record(str(error), now)
        except JUNK:
            self.refuse_record("the record is damaged", now)


@lru_cache(maxsize=_MAX_FAILURES)
def _log_failure(text: str, lasts: bool) -> None:
    """Log a failure once, however many ranks have it."""
    level = logging.WARNING if lasts else logging.DEBUG
    log.log(level, "the probe in a rank cannot read %s", text)


def _raised(fields: dict[str, Any], now: float, *, uncaught: bool) -> Raised:
    frames = [values.frame(place) for place in fields["frames"][: limits.FRAMES_PER_STACK]]
    text = f"{fields['type']}: {fields['text']}".removesuffix(": ")
    cause, raised_by = fields.get("cause"), fields.get("raised_by")
    if raised_by is not None:
        named = raised_by[: limits.RAISING_RANKS]
        raised_by = tuple(values.number(rank, limits.WORLD_SIZE) for rank in named)
    error_number = int(fields.get("errno", 0))
    return Raised(
        text[:_MAX_TEXT_CHARS],
        frames,
        now,
        uncaught,
        _raised({**cause, "cause": None}, now, uncaught=False) if cause else None,
        raised_by,
        error_number if 0 < error_number <= _MAX_ERROR_NUMBER else 0,
    )
