"""What one probe has said so far."""

import contextlib
import json
from collections import deque
from functools import lru_cache
from typing import Any, NamedTuple

from hangwatch_agent.base.frames import Place, RawFrame
from hangwatch_agent.probe import values
from hangwatch_agent.probe.records import Record, TooLarge, decode_record
from hangwatch_proto import limits

_MAX_TEXT_CHARS = 2100
_MAX_STEPS = 12
_KEPT_PAUSES = 64
_KEPT_PLACES = 256
_START_UP_CHANGES = 10
"""A job's first few calls are those of its start-up, which says nothing of its steps."""


class Raised(NamedTuple):
    """An exception in a rank."""

    text: str
    frames: list[RawFrame]
    at: float
    uncaught: bool


class Counts(NamedTuple):
    """How many calls a rank has made, and since when that has been so."""

    issued: int
    finished: int
    changes: int
    """How often the probe has seen them change."""
    since: float
    """The first reading with these numbers."""
    read_at: float

    @property
    def changed_at(self) -> float:
        """0 if they were never seen to change."""
        return self.since if self.changes else 0.0

    @property
    def still_s(self) -> float:
        return self.read_at - self.since


class Pause(NamedTuple):
    """A time for which a rank's counts stood still, and after which they moved again."""

    ended_at: float
    length_s: float


class PlaceSample(NamedTuple):
    """Where the training thread stood at one reading, and for how long a time that stands."""

    seconds: float
    place: Place
    is_loading: bool
    is_collecting: bool


class RecordAnswer(NamedTuple):
    """A record, or the reason why there is none."""

    record: Record | None
    error: str
    at: float
    counts: Counts | None
    """As they were when the record was read."""


class ProbeFacts:
    """The latest of each thing that a probe says. Each field is replaced whole, so that another
    thread may read it.
    """

    def __init__(self) -> None:
        self.identity: tuple[int, int] | None = None
        """Rank and world size."""
        self.counts: Counts | None = None
        self.calls_error = ""
        """Why some of the rank's calls are not recorded or not counted."""
        self.pauses: deque[Pause] = deque(maxlen=_KEPT_PAUSES)
        """For the reader to take away."""
        self._places: deque[Any] = deque(maxlen=_KEPT_PLACES)
        self.samples_main = True
        """Whether its places are those of the main thread."""
        self.steps: dict[str, int] = {}
        self.uncaught: Raised | None = None
        self.handling: Raised | None = None
        self.answer: RecordAnswer | None = None

    def take(self, line: bytes, now: float) -> None:
        """Junk is ignored: everything works without the probe."""
        with contextlib.suppress(*values.JUNK):
            message = json.loads(line)
            if message.get("identity"):
                rank, world_size = message["identity"]
                world_size = values.number(world_size, limits.WORLD_SIZE + 1)
                self.identity = values.number(rank, world_size), world_size
            if message.get("counts"):
                self._take_counts(message["counts"], now)
            if "calls_error" in message:
                self.calls_error = values.name(message["calls_error"])
            if message.get("places"):
                self._take_places(message["places"])
            if "steps" in message:
                self.steps = _steps(message["steps"] or {})
            if message.get("uncaught"):
                self.uncaught = _raised(message["uncaught"], now, uncaught=True)
            if "handling" in message:
                handling = message["handling"]
                self.handling = _raised(handling, now, uncaught=False) if handling else None
            if "record_error" in message:
                self.refuse_record(values.name(message["record_error"]), now)
            elif "record" in message:
                self._take_record(message["record"], now)

    @property
    def has_places(self) -> bool:
        return bool(self._places)

    def take_places(self) -> list[PlaceSample]:
        """Those since the last call. They are checked here, since many at once cost less."""
        samples = []
        for _ in range(len(self._places)):
            with contextlib.suppress(*values.JUNK):
                seconds, place, loads, collects = self._places.popleft()
                sample = values.seconds(seconds), _place(*place), bool(loads), bool(collects)
                samples.append(PlaceSample(*sample))
        return samples

    def refuse_record(self, reason: str, now: float) -> None:
        self.answer = RecordAnswer(None, reason, now, self.counts)

    def _take_counts(self, fields: dict[str, Any], now: float) -> None:
        """The probe tells lengths of time, since its clock may be offset from ours."""
        issued, changes = values.number(fields["issued"]), values.number(fields["changes"])
        finished = min(issued, max(0, int(fields["finished"])))
        still_s, paused_s = values.seconds(fields["still_s"]), values.seconds(fields["paused_s"])
        last = self.counts
        is_same = last and (last.issued, last.changes) == (issued, changes)
        since = last.since if last and is_same else max(0.0, now - still_s)
        if last and not is_same and paused_s:
            self.pauses.append(Pause(since, paused_s))
        self.counts = Counts(issued, finished, changes, since, min(now, since + still_s))

    def _take_places(self, fields: dict[str, Any]) -> None:
        self.samples_main = bool(fields["is_main"])
        if self.counts and self.counts.changes >= _START_UP_CHANGES:
            self._places.extend(fields["samples"][:_KEPT_PLACES])

    def _take_record(self, fields: Any, now: float) -> None:
        try:
            self.answer = RecordAnswer(decode_record(fields), "", now, self.counts)
        except TooLarge as error:
            self.refuse_record(str(error), now)
        except values.JUNK:
            self.refuse_record("the record is damaged", now)


@lru_cache(maxsize=256)
def _place(*fields: Any) -> Place:
    return Place(*values.frame(fields)[:3])


def _raised(fields: dict[str, Any], now: float, *, uncaught: bool) -> Raised:
    frames = [values.frame(place) for place in fields["frames"][: limits.FRAMES_PER_STACK]]
    text = f"{fields['type']}: {fields['text']}".removesuffix(": ")
    return Raised(text[:_MAX_TEXT_CHARS], frames, now, uncaught)


def _steps(steps: dict[str, Any]) -> dict[str, int]:
    return {
        values.name(name): value
        for name, value in list(steps.items())[:_MAX_STEPS]
        if type(value) is int and abs(value) < 1 << 63
    }
