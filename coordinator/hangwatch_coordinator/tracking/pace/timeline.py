"""Sums a job's seconds by part, by line and over time, in bounded space."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

from hangwatch_coordinator.model.stacks import Frame
from hangwatch_coordinator.model.time_spent import (
    LineTimeDocument,
    Part,
    SliceDocument,
    TimeSpentDocument,
)

_MOST_SLICES = 128
_KEPT_LINES, _SHOWN_LINES_OF_A_PART = 256, 3
_STEPS, _COUNTED_S = "steps", "counted_s"
"""A slice holds its steps too, and for how many of its seconds they were counted."""
_PAUSES = (Part.EVALUATION, Part.CHECKPOINT, Part.HUNG)


class Line(NamedTuple):
    """A line of the job's own code, within one part of its time."""

    part: Part
    file: str
    line: int
    function: str
    source: str | None

    @classmethod
    def of(cls, part: Part, frame: Frame) -> "Line":
        return cls(part, frame.file, frame.line, frame.function, frame.text or None)


class Timeline:
    """Slices of a job's time, which double in length whenever there are too many.

    Times count from the job's start. Whatever is not added to a part is `other`.
    """

    def __init__(self) -> None:
        self._slice_s = 1.0
        self._slices: dict[int, dict[str, float]] = {}
        self._lines: dict[Line, float] = {}

    @classmethod
    def of(cls, document: TimeSpentDocument) -> "Timeline":
        """Return the timeline from which this document was made."""
        timeline = cls()
        for each in document["timeline"]:
            start_s, end_s = each["start_s"], each["end_s"]
            timeline.add(start_s, end_s, each["time_s"])
            if (rate := each["steps_per_second"]) is not None:
                timeline.add_steps(start_s, end_s, rate * (end_s - start_s))
        for e in document["lines"]:
            line = Line(Part(e["part"]), e["file"], e["line"], e["function"], e["source"])
            timeline.add_lines([(line, e["seconds"])])
        return timeline

    def copy(self) -> "Timeline":
        other = Timeline()
        other._slice_s, other._lines = self._slice_s, dict(self._lines)
        other._slices = {number: dict(sums) for number, sums in self._slices.items()}
        return other

    def add(self, start_s: float, end_s: float, amounts: Mapping[str, float]) -> None:
        """Spread the seconds of some parts evenly over the time between two moments."""
        self._make_room(end_s)
        for number, overlap_s in self._overlaps(start_s, end_s):
            sums = self._slices.setdefault(number, {})
            for key, amount in amounts.items():
                sums[key] = sums.get(key, 0.0) + amount * overlap_s / (end_s - start_s)

    def add_steps(self, start_s: float, end_s: float, steps: float) -> None:
        self.add(start_s, end_s, {_STEPS: steps, _COUNTED_S: end_s - start_s})

    def add_lines(self, seconds: Iterable[tuple[Line, float]]) -> None:
        lines = self._lines
        for line, amount in seconds:
            lines[line] = lines.get(line, 0.0) + amount
        if len(lines) > _KEPT_LINES:
            self._lines = dict(sorted(lines.items(), key=lambda e: -e[1])[: _KEPT_LINES // 2])

    def slices(self, duration_s: float, *, has_trained: bool) -> list[SliceDocument]:
        """Return the slices up to the job's present age.

        Only training shows that what came before it was start-up, and not the job's real work.
        """
        self._make_room(duration_s)
        named = [p for p in Part if p is not Part.OTHER and (has_trained or p is not Part.STARTUP)]
        slices: list[SliceDocument] = []
        for number, length_s in self._overlaps(0.0, duration_s):
            sums, start_s = self._slices.get(number, {}), number * self._slice_s
            scale = length_s / max(length_s, sum(sums.get(part, 0.0) for part in named))
            # Running totals are rounded, so that the parts still add up.
            totals = accumulate((scale * sums.get(part, 0.0) for part in named), initial=0.0)
            ends = pairwise(round(total, 2) for total in (*totals, length_s))
            parts = zip((*named, Part.OTHER), ends, strict=True)
            seconds = {part.value: round(end - start, 2) for part, (start, end) in parts}
            counted_s = sums.get(_COUNTED_S, 0.0)
            slices.append(
                {
                    "start_s": start_s,
                    "end_s": round(start_s + length_s, 2),
                    "time_s": {part: each for part, each in seconds.items() if each > 0},
                    "steps_per_second": _rate(sums[_STEPS], counted_s) if counted_s else None,
                }
            )
        return slices

    def seconds_of(self, part: Part) -> float:
        return sum(sums.get(part, 0.0) for sums in self._slices.values())

    def steps_per_second(self) -> float | None:
        """Return the rate of the counted steps, without the pauses between them."""
        steps = seconds = 0.0
        for sums in self._slices.values():
            paused = sum(sums.get(part, 0.0) for part in _PAUSES) / self._slice_s
            steps += sums.get(_STEPS, 0.0)
            seconds += sums.get(_COUNTED_S, 0.0) * max(0.0, 1 - paused)
        return _rate(steps, seconds) if steps and seconds >= 1 else None

    def lines(self) -> list[LineTimeDocument]:
        shown: list[LineTimeDocument] = []
        counts: dict[Part, int] = defaultdict(int)
        for each, seconds in sorted(self._lines.items(), key=lambda pair: -pair[1]):
            counts[each.part] += 1
            if counts[each.part] <= _SHOWN_LINES_OF_A_PART and round(seconds, 1):
                shown.append(
                    {
                        "part": each.part.value,
                        "file": each.file,
                        "line": each.line,
                        "function": each.function,
                        "source": each.source,
                        "seconds": round(seconds, 1),
                    }
                )
        return shown

    def _overlaps(self, start_s: float, end_s: float) -> Iterator[tuple[int, float]]:
        """Yield the number of each slice between two moments, and its seconds between them."""
        length_s = self._slice_s
        for number in range(int(max(0.0, start_s) // length_s), math.ceil(end_s / length_s)):
            overlap_s = min(end_s, (number + 1) * length_s) - max(start_s, number * length_s)
            if overlap_s > 0:
                yield number, overlap_s

    def _make_room(self, until_s: float) -> None:
        while until_s > _MOST_SLICES * self._slice_s:
            halves, self._slices, self._slice_s = self._slices, {}, 2 * self._slice_s
            for number, half in halves.items():
                sums = self._slices.setdefault(number // 2, {})
                for key, amount in half.items():
                    sums[key] = sums.get(key, 0.0) + amount


def _rate(steps: float, seconds: float) -> float:
    return float(f"{steps / seconds:.3g}")
