"""Describes a node's readings over time."""

from collections.abc import Collection, Sequence

from hangwatch_coordinator.model.documents import HistoryDocument
from hangwatch_coordinator.model.evidence import HistoryPoint, Node

_MOST_RANKS = 16


def history_document(
    node: Node, points: Sequence[HistoryPoint], first_ranks: Collection[int], now: float
) -> HistoryDocument:
    """Return a node's series of readings, with those of a limited number of its ranks.

    `first_ranks` come before the node's other ranks, and so are the last to be left out.
    """
    chosen = sorted(enumerate(node.ranks), key=lambda pair: (pair[1] not in first_ranks, pair[1]))

    def column(index: int) -> list[int | None]:
        values = (point.values[index] for point in points)
        return [round(value) if value >= 0 else None for value in values]

    return {
        "node": node.name,
        "scope": node.memory.scope if node.memory else None,
        "limit_bytes": node.memory.limit_bytes if node.memory else None,
        "seconds": [round(point.at - now, 1) for point in points],
        "used_bytes": [point.used_bytes for point in points],
        "steps": [point.step for point in points],
        "ranks": [
            {
                "rank": number,
                "own_bytes": column(4 * index),
                "workers_bytes": column(4 * index + 1),
                "gpu_percent": column(4 * index + 2),
                "gpu_watts": column(4 * index + 3),
            }
            for index, number in chosen[:_MOST_RANKS]
        ],
    }
