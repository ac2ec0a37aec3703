"""Lays out the map of a live job's ranks by node, coloured by one of their readings."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from hangwatch_coordinator.explain.readings import gpu_read_at, is_before_standstill
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.evidence import Gpu, GpuActivity
from hangwatch_coordinator.render.html_map import CULPRIT, NUMBERED_NODES, NUMBERED_RANKS

_MOST_TILES = 1024
_BANDS = 5


class Shade(NamedTuple):
    """One colour of the map. Of several on a node, its tile shows the one that sorts first."""

    order: int
    colour: str
    """The name of a class in the style sheet."""
    label: str


_BLAMED = Shade(-9, CULPRIT, "culprit")
_UNREAD = Shade(99, "unseen", "no reading")
_ACTIVITIES = {
    activity: Shade(order, activity, activity)
    for order, activity in enumerate(("blocked", "gone", "unknown", "waiting", "working", "idle"))
}
_GPU_ACTIVITIES = {
    GpuActivity.LOST: Shade(-2, CULPRIT, "lost"),
    GpuActivity.SPINNING: Shade(50, "waiting", "spinning"),
}
_PERCENTS = [
    Shade(band, f"band{band}", f"{band * 100 // _BANDS} to {(band + 1) * 100 // _BANDS}%")
    for band in range(_BANDS)
]


def _by_share(share: float | None) -> Shade:
    return _UNREAD if share is None else _PERCENTS[min(_BANDS - 1, int(share * _BANDS))]


def _by_gpu(assessment: Assessment, _: float | None) -> Shade:
    return min(map(_gpu_shade, _shown_gpus(assessment)), default=_UNREAD)


def _shown_gpus(assessment: Assessment) -> list[Gpu]:
    gpus = () if assessment.rank.exit else assessment.rank.gpus
    return [gpu for gpu in gpus if not is_before_standstill(gpu, assessment)]


def _gpu_age_s(assessments: Sequence[Assessment], now: float) -> float | None:
    """Return the age of the oldest GPU reading that the map is coloured by."""
    moments = (gpu_read_at(gpu, each.rank) for each in assessments for gpu in _shown_gpus(each))
    return max((now - at for at in moments), default=None)


def _gpu_shade(gpu: Gpu) -> Shade:
    percent = gpu.utilization_percent
    return _GPU_ACTIVITIES.get(gpu.activity) or _by_share(percent and percent / 100)


class Scale(NamedTuple):
    """One way of colouring the ranks."""

    title: str
    shade_of: Callable[[Assessment, float | None], Shade]
    """Of a rank, given the share of time that it waits."""
    tile_shows: str
    """Which of a node's ranks gives the colour to its tile."""


SCALES = {
    "activity": Scale(
        "Activity", lambda each, _: _ACTIVITIES.get(each.activity, _UNREAD), "that is worst off"
    ),
    "wait": Scale("Time spent waiting", lambda _, waiting: _by_share(waiting), "that waits least"),
    "gpu": Scale("GPU use", _by_gpu, "whose GPU does least"),
}


class Cell(NamedTuple):
    """One rank on the map."""

    shade: Shade
    rank: int
    is_blamed: bool


class Tile(NamedTuple):
    """One node of a large job, or a few, shown as the rank there that is worst off."""

    colour: str
    rank: int
    title: str
    is_blamed: bool


class LiveMap(NamedTuple):
    """A cell for each rank by node or, for a large job, a tile for each node."""

    scale: str
    nodes: dict[str, list[Cell]]
    tiles: list[Tile]
    nodes_per_tile: int
    legend: list[tuple[Shade, int]]
    """With the number of ranks."""
    age_s: float | None
    """Of the oldest GPU reading, on a map of those."""
    scales: dict[str, Scale] = SCALES


def live_map(
    assessments: Sequence[Assessment],
    waiting: Mapping[int, float],
    blamed: Collection[int],
    scale: str,
    now: float,
) -> LiveMap:
    """Lay out the ranks, which are in order. `waiting` has each one's share of time in waits.

    It keeps no object for a rank that it does not draw: thousands would set off the garbage
    collector.
    """
    shade_of = SCALES[scale].shade_of
    counts: dict[Shade, int] = defaultdict(int)
    cells: dict[str, list[Cell]] = defaultdict(list)
    worst: dict[str, tuple[bool, int, float, int, Shade]] = {}
    may_number = len(assessments) <= NUMBERED_RANKS
    for each in assessments:
        number, node = each.rank.rank, each.rank.node
        share, is_blamed = waiting.get(number), number in blamed
        shade = _BLAMED if is_blamed and scale == "activity" else shade_of(each, share)
        counts[shade] += 1
        urgency = not is_blamed, shade.order, share or 0, number, shade
        if node not in worst or urgency < worst[node]:
            worst[node] = urgency
        if may_number:
            cells[node].append(Cell(shade, number, is_blamed))
    legend = sorted(counts.items())
    age_s = _gpu_age_s(assessments, now) if scale == "gpu" else None
    if may_number and len(cells) <= NUMBERED_NODES:
        return LiveMap(scale, cells, [], 1, legend, age_s)
    by_node = [(urgency, node) for node, urgency in worst.items()]
    per_tile = math.ceil(len(by_node) / _MOST_TILES)
    shown = (min(by_node[at : at + per_tile]) for at in range(0, len(by_node), per_tile))
    tiles = [
        Tile(shade.colour, number, f"{node}: rank {number}, {shade.label}", not is_innocent)
        for (is_innocent, _, _, number, shade), node in shown
    ]
    return LiveMap(scale, {}, tiles, per_tile, legend, age_s)
