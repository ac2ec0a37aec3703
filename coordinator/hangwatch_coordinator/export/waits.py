"""Describes which stack groups of a hung job wait for which others."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from hangwatch_coordinator.model.collectives import Edge
from hangwatch_coordinator.model.documents import GroupDocument, WaitDocument
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.waits import Waiters

_MOST_GROUPS = 32


def wait_documents(diagnosis: Diagnosis, groups: Sequence[GroupDocument]) -> list[WaitDocument]:
    """Return the wait graph's edges between the first groups, which go by their positions."""
    if not any(node.needs or node.collective for node in diagnosis.waits.nodes):
        return []
    group_of = {n: at for at, group in enumerate(groups[:_MOST_GROUPS]) for n in group["ranks"]}
    edges: dict[tuple[int, int], bool] = {}
    for node in diagnosis.waits.nodes:
        for members, needs in _waits(node):
            waiters = {group_of[number] for number in members if number in group_of}
            awaited = {(group_of[n], edge) for n, edge in needs.items() if n in group_of}
            for waiter, (other, edge) in itertools.product(waiters, awaited):
                if waiter != other:
                    edges[waiter, other] = edges.get((waiter, other)) or edge is Edge.RECORDED
    return [
        {"group": waiter, "for_group": awaited, "is_recorded": is_recorded}
        for (waiter, awaited), is_recorded in sorted(edges.items())
    ]


def _waits(node: Waiters) -> Iterator[tuple[set[int], Mapping[int, Edge]]]:
    """Yield sets of waiting ranks, each with the ranks that it waits for.

    In a mismatch all have arrived, and each waits for those that made another call.
    """
    members = set(node.ranks)
    yield members, node.needs or {}
    if node.collective and node.collective.is_mismatched:
        sides: dict[tuple[str, int, str], set[int]] = defaultdict(set)
        for call, ranks in node.collective.calls:
            sides[call.operation, call.elements, call.dtype].update(ranks)
        callers = set().union(*sides.values())
        for side in itertools.islice(sides.values(), _MOST_GROUPS):
            yield members & side, dict.fromkeys(callers - side, Edge.RECORDED)
