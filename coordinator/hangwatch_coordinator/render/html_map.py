"""Lays out the map of an incident's ranks by node, coloured by their stack groups."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from hangwatch_coordinator.model.documents import GroupDocument, NodeRanksDocument

CULPRIT = "culprit"
_UNSEEN, _OTHER = "unseen", "other"
_HUES = 6
NUMBERED_RANKS, NUMBERED_NODES = 256, 32
_CLOSE_UPS, _CLOSE_UP_RANKS = 4, 64
_MOST_BARS = 4096
_WIDTH, _GAP = 1056, 3


class Node(NamedTuple):
    """One node of the map, with its ranks."""

    name: str
    ranks: Sequence[int]
    colours: list[str]


class Run(NamedTuple):
    """Neighbouring ranks of one colour."""

    x: float
    width: float
    colour: str


class Bar(NamedTuple):
    """One node as a bar of its ranks' colours."""

    node: Node
    x: int
    y: int
    runs: list[Run]


class Grid(NamedTuple):
    """The nodes of a large job, as rows of bars."""

    width: int
    height: int
    bar_width: int
    bar_height: int
    bars: list[Bar]
    left_out: int


class RankMap(NamedTuple):
    """Which rank is on which node, coloured by its stack group."""

    numbered: list[Node]
    """All nodes, or with a grid, those of the culprits."""
    grid: Grid | None


def group_colours(groups: Sequence[GroupDocument]) -> list[str]:
    """Return, for each group, the class in the style sheet that colours it."""
    hues = (f"hue{number}" for number in range(_HUES))
    return [
        CULPRIT if group["is_culprit"] else next(hues, _OTHER) if group["frames"] else _UNSEEN
        for group in groups
    ]


def rank_map(documents: Sequence[NodeRanksDocument], colour_of: Mapping[int, str]) -> RankMap:
    """Lay out a small job with each rank's number, and a large one as a grid of bars."""
    nodes = [
        Node(node["name"], node["ranks"], [colour_of[rank] for rank in node["ranks"]])
        for node in sorted(documents, key=lambda node: node["ranks"][0])
    ]
    if len(nodes) <= NUMBERED_NODES and sum(len(n.ranks) for n in nodes) <= NUMBERED_RANKS:
        return RankMap(nodes, None)
    blamed = [n for n in nodes if CULPRIT in n.colours and len(n.ranks) <= _CLOSE_UP_RANKS]
    return RankMap(blamed[:_CLOSE_UPS], _grid(nodes))


def _grid(nodes: list[Node]) -> Grid:
    shown = nodes
    if len(nodes) > _MOST_BARS:
        unusual_first = sorted(
            nodes, key=lambda n: (CULPRIT not in n.colours, {*n.colours} == {"hue0"})
        )
        shown = sorted(unusual_first[:_MOST_BARS], key=lambda node: node.ranks[0])
    columns = min(len(shown), 16 if len(shown) <= 128 else 32 if len(shown) <= 1024 else 48)
    width, height = _WIDTH // columns - _GAP, 18 if columns <= 16 else 10 if columns == 32 else 5
    bars = [
        Bar(
            node,
            _GAP + index % columns * (width + _GAP),
            _GAP + index // columns * (height + _GAP),
            _runs(node.colours, width),
        )
        for index, node in enumerate(shown)
    ]
    bottom = bars[-1].y + height + _GAP
    return Grid(_WIDTH + _GAP, bottom, width, height, bars, len(nodes) - len(shown))


def _runs(colours: list[str], width: int) -> list[Run]:
    if len({*colours}) == 1:
        return [Run(0, width, colours[0])]
    runs, start, each = [], 0, width / len(colours)
    for colour, members in groupby(colours):
        count = len(list(members))
        runs.append(Run(round(start * each, 1), max(2, round(count * each, 1)), colour))
        start += count
    return sorted(runs, key=lambda run: run.colour == CULPRIT)  # Drawn last, so never covered.
