"""Plots of progress, memory and GPU readings, as coordinates for SVG.

They are percentages of the plot's area, so that it fits any width while its text keeps its size.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

from hangwatch_coordinator.explain.wording import size
from hangwatch_coordinator.model.documents import HistoryDocument
from hangwatch_coordinator.render.html_map import CULPRIT

_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
_MOST_TICKS = 4
_UNREAD_S = 12.0
"""Without the probe, the step of a healthy job goes unread for up to this long."""
_COLOURS = [f"line{number}" for number in range(8)]

_RankSeries = Literal["own_bytes", "workers_bytes", "gpu_percent", "gpu_watts"]


class Subject(Enum):
    """What a plot is about."""

    PROGRESS = auto()
    MEMORY = auto()
    GPU = auto()


class Series(NamedTuple):
    """One line of a plot."""

    label: str
    colour: str
    seconds: Sequence[float]
    """Before the plot's end, so none is positive."""
    values: Sequence[int | None]
    is_dashed: bool = False


class Curve(NamedTuple):
    """A line as it is drawn."""

    series: Series
    path: str
    last_value: str


class Plot(NamedTuple):
    """One plot, with its axes and lines."""

    title: str
    note: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    limit_y: float | None
    paused_x: float | None


def plots(
    histories: Sequence[HistoryDocument],
    subjects: Sequence[Subject],
    blamed: Collection[int],
    paused_s: float | None,
    end_label: str,
) -> list[Plot]:
    """Return plots in the order of the subjects, without those of which nothing was read."""
    histories = [history for history in histories if len(history["seconds"]) > 1]
    span_s = max([1.0, *(-history["seconds"][0] for history in histories)])
    canvas = _Canvas(span_s, paused_s, end_label)
    found: list[Plot] = []
    for subject in subjects:
        if subject is Subject.PROGRESS:
            found += _progress(canvas, histories)
        else:
            draw = _memory if subject is Subject.MEMORY else _gpu
            found += [plot for history in histories for plot in draw(canvas, history, blamed)]
    return found


def _progress(canvas: "_Canvas", histories: Sequence[HistoryDocument]) -> Iterator[Plot]:
    series = [
        Series(history["node"], colour, *_fresh_steps(history["seconds"], history["steps"]))
        for history, colour in zip(histories, _COLOURS, strict=False)
        if any(step is not None for step in history["steps"])
    ]
    if series:
        lowest = min(step for one in series for step in one.values if step is not None)
        yield canvas.plot("Progress", series, "{:,.0f}".format, note="step", lowest=lowest)


def _fresh_steps(
    seconds: Sequence[float], steps: Sequence[int | None]
) -> tuple[list[float], list[int | None]]:
    """Drop brief repeats of an old step reading, which would draw steady progress as stairs."""
    points = zip(seconds, steps, strict=False)
    runs = [list(run) for _, run in itertools.groupby(points, key=lambda point: point[1])]
    kept = []
    for run in runs:
        is_pause = run is runs[-1] or run[-1][0] - run[0][0] > _UNREAD_S
        kept += run if is_pause else run[:1]
    return [at for at, _ in kept], [step for _, step in kept]


def _gpu(canvas: "_Canvas", history: HistoryDocument, blamed: Collection[int]) -> Iterator[Plot]:
    node, note = history["node"], _rank_note(history)
    if percents := _by_rank(history, blamed, "gpu_percent"):
        title = f"GPU utilization on {node}"
        yield canvas.plot(title, percents, "{:g}%".format, note=note, at_least=100)
    if watts := _by_rank(history, blamed, "gpu_watts"):
        yield canvas.plot(f"GPU power on {node}", watts, "{:g} W".format, note=note)


def _memory(canvas: "_Canvas", history: HistoryDocument, blamed: Collection[int]) -> Iterator[Plot]:
    node = history["node"]
    if limit := history["limit_bytes"]:
        used = [Series("in use", "total", history["seconds"], history["used_bytes"])]
        note = f"{size(history['used_bytes'][-1])} of {size(limit)} ({history['scope']})"
        yield canvas.plot(f"Memory on {node}", used, size, note=note, limit=limit)
    workers = [
        series._replace(label=f"workers of {series.label}", is_dashed=True)
        for series in _by_rank(history, blamed, "workers_bytes")
        if any(series.values)
    ]
    if held := _by_rank(history, blamed, "own_bytes") + workers:
        yield canvas.plot(f"Memory of each rank on {node}", held, size, note=_rank_note(history))


def _by_rank(history: HistoryDocument, blamed: Collection[int], field: _RankSeries) -> list[Series]:
    """Return each rank's series, in the rank's own colour. Red goes to the first culprit."""
    ranks = history["ranks"][: len(_COLOURS)]
    red = next((rank["rank"] for rank in ranks if rank["rank"] in blamed), None)
    return [
        Series(
            f"rank {rank['rank']}{' (culprit)' * (rank['rank'] in blamed)}",
            CULPRIT if rank["rank"] == red else colour,
            history["seconds"],
            rank[field],
        )
        for rank, colour in zip(ranks, _COLOURS, strict=False)
        if any(value is not None for value in rank[field])
    ]


def _rank_note(history: HistoryDocument) -> str:
    return f"{len(_COLOURS)} of its ranks" if len(history["ranks"]) > len(_COLOURS) else ""


class _Canvas(NamedTuple):
    """The time axis that the plots of one page share."""

    span_s: float
    paused_s: float | None
    end_label: str

    def plot(
        self,
        title: str,
        series: list[Series],
        show: Callable[[float], str],
        *,
        note: str,
        lowest: int = 0,
        at_least: int = 0,
        limit: int = 0,
    ) -> Plot:
        highest = max(at_least, limit, *(value or 0 for one in series for value in one.values))
        rough = max(1, (highest - lowest) / _MOST_TICKS)
        step = 2 ** math.ceil(math.log2(rough)) if show is size else _round_up(rough)
        bottom = lowest // step * step
        steps = max(1, math.ceil((highest - bottom) / step))

        def y(value: float) -> float:
            return round(100 - 100 * (value - bottom) / (steps * step), 1)

        def curve(one: Series) -> Curve:
            last = next(value for value in reversed(one.values) if value is not None)
            return Curve(one, self._path(one, y), show(last))

        return Plot(
            title,
            note,
            list(map(curve, series)),
            self._x_ticks(),
            [(y(at), show(at)) for at in (bottom + count * step for count in range(steps + 1))],
            y(limit) if limit else None,
            max(0, self._x(-self.paused_s)) if self.paused_s else None,
        )

    def _x(self, seconds: float) -> float:
        return round(100 + 100 * seconds / self.span_s, 1)

    def _x_ticks(self) -> list[tuple[float, str]]:
        fitting = (step for step in _TIME_STEPS_S if self.span_s <= _MOST_TICKS * step)
        step = next(fitting, round(self.span_s / _MOST_TICKS))
        return [(self._x(0), self.end_label)] + [
            (self._x(-ago), f"-{ago} s" if step < 60 else f"-{ago // 60} min")
            for ago in range(step, int(self.span_s) + 1, step)
        ]

    def _path(self, series: Series, y: Callable[[float], float]) -> str:
        """Return a series as an SVG path, in which a missing reading leaves a gap."""
        before = [None, *series.values]
        return "".join(
            f"{'M' if previous is None else 'L'}{self._x(at):g} {y(value):g}"
            for at, value, previous in zip(series.seconds, series.values, before, strict=False)
            if value is not None
        )


def _round_up(value: float) -> float:
    """Round a value up to a whole number that reads well on an axis."""
    unit: float = 10 ** math.floor(math.log10(value))
    nice = (factor * unit for factor in (1, 2, 2.5, 5, 10))
    return next(each for each in nice if each >= value and each % 1 == 0)
