"""The wait graph: which ranks wait in which call, and whom each call needs.

Ranks that wait in the same collective share one node, so the graph grows with the job and not with
its square.
"""

import graphlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.collectives import Edge, MatchedCollective, UnmatchedTransfer
from hangwatch_coordinator.model.records import Call


@dataclass(frozen=True, eq=False)
class Waiters:
    """A node of the graph: the ranks that wait in one call, with an edge to each that they need."""

    ranks: list[int]
    needs: Mapping[int, Edge] | None
    """None if that is not known, and may be any rank. Empty if all that it needs have arrived."""
    collective: MatchedCollective | None = None
    transfers: Sequence[UnmatchedTransfer] = ()


@dataclass(frozen=True)
class WaitGraph:
    """The waits of one job's ranks for one another."""

    nodes: Sequence[Waiters] = ()
    mismatches: Sequence[MatchedCollective] = ()
    """The collectives whose calls differ, if only in size."""
    calls: Mapping[int, Call] = field(default_factory=dict)
    """The call that each rank waits in, if its record tells."""

    def awaited(self, candidates: Sequence[Assessment]) -> list[Assessment]:
        """Return those of the candidates that some waiting rank needs, or may need."""
        if not candidates or any(node.needs is None for node in self.nodes):
            return list(candidates)
        needed = {number for node in self.nodes for number in node.needs or ()}
        return [each for each in candidates if each.rank.rank in needed]

    def may_complete(self) -> bool:
        """Return whether some call has all of its members, and lacks only a working link."""
        return any(node.needs is not None and not node.needs for node in self.nodes)

    def cycle(self, weakest: Edge) -> list[Waiters]:
        """Return nodes that wait for one another, cut down to the ranks that the others need.

        The shortest cycles are taken: a longer one also runs through ranks that only wait behind.
        """
        needs = {
            n: {r for r, edge in (n.needs or {}).items() if edge >= weakest} for n in self.nodes
        }
        if not any(needs.values()):
            return []
        node_of = {number: node for node in needs for number in node.ranks}
        edges = {n: {node_of[r] for r in ranks if r in node_of} - {n} for n, ranks in needs.items()}
        found = [n for n in edges if any(n in edges[other] for other in edges[n])]
        if not found:
            try:
                graphlib.TopologicalSorter(edges).prepare()
            except graphlib.CycleError as error:
                found = error.args[1][1:]
        needed = {number for node in found for number in needs[node]}
        return [replace(node, ranks=[n for n in node.ranks if n in needed]) for node in found]

    def without(self, moving: Set[int]) -> "WaitGraph":
        """Return the part of the graph that is left if these ranks do not wait."""
        if not moving:
            return self
        nodes = [
            replace(node, ranks=ranks, needs=_needs_without(node, moving))
            for node in self.nodes
            if (ranks := [number for number in node.ranks if number not in moving])
        ]
        calls = {number: call for number, call in self.calls.items() if number not in moving}
        return WaitGraph(nodes, self.mismatches, calls)


def _needs_without(node: Waiters, moving: Set[int]) -> Mapping[int, Edge] | None:
    """Return whom a call needs if these ranks move.

    Such a rank is not stuck in an earlier call, and without a record it has not arrived.
    """
    if node.collective is None:
        return node.needs
    needs = {n: e for n, e in (node.needs or {}).items() if e is not Edge.QUEUED or n not in moving}
    needs |= {number: Edge.INFERRED for number in node.collective.unrecorded if number in moving}
    return needs if needs or node.needs is not None else None
