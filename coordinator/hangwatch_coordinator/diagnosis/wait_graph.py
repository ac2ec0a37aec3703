"""Who waits for whom, and where those waits end.

Ranks that wait in the same collective share one node, so the graph grows with the job and not with
its square.
"""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import lru_cache

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.collectives import match, match_collectives
from hangwatch_coordinator.diagnosis.stack_groups import are_alternatives
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.collectives import MatchedCollective
from hangwatch_coordinator.model.records import Call, GroupKey, Record
from hangwatch_coordinator.model.stacks import Frame, Stack, user_frame_of
from hangwatch_coordinator.model.terms import Activity

_OPPOSITE = {"send": "recv", "recv": "send"}


class Edge(IntEnum):
    """How it is known that a call needs a rank. The higher, the surer."""

    INFERRED = auto()
    """From stacks."""
    QUEUED = auto()
    """The rank has issued it behind an unfinished call, which under NCCL mostly holds it up."""
    RECORDED = auto()
    """The rank has not issued it."""


@dataclass(eq=False)
class Waiters:
    """A node of the graph: the ranks that wait in one call, with an edge to each that they need."""

    members: list[Assessment]
    needs: Mapping[int, Edge] | None
    """None if that is not known, and may be any rank. Empty if all that it needs have arrived."""
    collective: MatchedCollective | None = None


@dataclass
class WaitGraph:
    """The waits of one job's ranks for one another."""

    nodes: list[Waiters]
    mismatches: list[MatchedCollective]
    """Those whose calls differ, if only in size."""
    calls: dict[int, Call]
    """The call that each rank waits in, if its record tells."""

    def awaited(self, candidates: Sequence[Assessment]) -> list[Assessment]:
        """Those of them that some waiting rank needs, or may need."""
        if any(node.needs is None for node in self.nodes):
            return list(candidates)
        needed = {number for node in self.nodes for number in node.needs or ()}
        return [each for each in candidates if each.rank.rank in needed]

    def may_complete(self) -> bool:
        """Whether some call has all of its members, and lacks only a working link."""
        return any(node.needs is not None and not node.needs for node in self.nodes)

    def cycle(self, weakest: Edge) -> list[Waiters]:
        """Nodes that wait for one another, cut down to the ranks that the others need.

        The shortest cycles are taken: a longer one also runs through ranks that only wait behind.
        """
        needs = {
            n: {r for r, edge in (n.needs or {}).items() if edge >= weakest} for n in self.nodes
        }
        node_of = {member.rank.rank: node for node in needs for member in node.members}
        edges = {n: {node_of[r] for r in ranks if r in node_of} - {n} for n, ranks in needs.items()}
        found = [n for n in edges if any(n in edges[other] for other in edges[n])]
        if not found:
            try:
                graphlib.TopologicalSorter(edges).prepare()
            except graphlib.CycleError as error:
                found = error.args[1][1:]
        needed = {number for node in found for number in needs[node]}
        return [replace(n, members=[m for m in n.members if m.rank.rank in needed]) for n in found]


def build_wait_graph(assessments: Sequence[Assessment], records: Mapping[int, Record]) -> WaitGraph:
    matched = match_collectives(records)
    graph = WaitGraph([], [each for each in matched.values() if each.has_unequal_sizes], {})
    by_number = {each.rank.rank: each for each in assessments}
    shared: dict[tuple[GroupKey, int, bool], Waiters] = {}
    unknown = Waiters([], None)
    for each in assessments:
        if each.activity is not Activity.WAITING:
            continue
        record = records.get(each.rank.rank)
        position, is_sure = _awaited_call(each, record) if record else (None, False)
        if record is None or position is None or record.history[position].is_p2p:
            if node := _point_to_point(each, by_number, records):
                graph.nodes.append(node)
            else:
                unknown.members.append(each)
            continue
        call, sequence = record.history[position], record.history.sequences[position]
        group, graph.calls[each.rank.rank] = record.groups[call.group], call
        if (key := (group.key, sequence, is_sure)) not in shared:
            collective = matched.get(key[:2]) or match(group, sequence, records)
            shared[key] = _in_collective(collective, each, by_number, is_sure=is_sure)
            graph.nodes.append(shared[key])
        shared[key].members.append(each)
    for node in shared.values():
        _add_queued(node, graph.calls)
    graph.nodes += [unknown] if unknown.members else []
    return graph


def _awaited_call(assessment: Assessment, record: Record) -> tuple[int | None, bool]:
    """Its position, and whether the rank is sure to be waiting for that one.

    Under NCCL it is the oldest unfinished one, and the rest is run-ahead. On a CPU backend calls
    overtake one another, so it is the one that the thread stands in.
    """
    history, unfinished = record.history, record.unfinished
    if not unfinished:
        return None, False
    if record.groups[history[unfinished[0]].group].backend == "nccl":
        return unfinished[0], True
    frame = user_frame_of(assessment.stack)
    here = [p for p in unfinished if frame and _same_line(user_frame_of(history[p].site), frame)]
    if history[unfinished[-1]].is_p2p:
        return unfinished[-1], False
    candidates = here or unfinished
    is_one_group = len({history[position].group for position in candidates}) == 1
    # A call that another thread made holds this one up only if it is that thread's own wait.
    is_own = bool(here) or not any(history[position].thread for position in candidates)
    return candidates[0], is_one_group and is_own


def _same_line(one: Frame | None, other: Frame) -> bool:
    return one is not None and one.place == other.place


def _in_collective(
    collective: MatchedCollective,
    waiter: Assessment,
    by_number: Mapping[int, Assessment],
    *,
    is_sure: bool,
) -> Waiters:
    """A member without a record is taken to have arrived if it waits at the same place."""

    def has_arrived(other: Assessment | None) -> bool:
        if other is None or other.activity is not Activity.WAITING:
            return False
        is_same = other.stack and waiter.stack and other.stack.place == waiter.stack.place
        return bool(is_same) or are_alternatives(other.stack, waiter.stack)

    needs = {n: Edge.INFERRED for n in collective.unrecorded if not has_arrived(by_number.get(n))}
    needs |= dict.fromkeys(collective.absent, Edge.RECORDED if is_sure else Edge.INFERRED)
    is_known = bool(needs) or (is_sure and bool(collective.group.members))
    return Waiters([], needs if is_known else None, collective)


def _add_queued(node: Waiters, awaited: Mapping[int, Call]) -> None:
    collective, here = node.collective, {member.rank.rank for member in node.members}
    if collective and collective.group.backend == "nccl" and node.needs is not None:
        callers = {number for made in collective.calls for number in made.ranks}
        behind = sorted(filter(awaited.__contains__, callers - here - collective.finished))
        node.needs = {**dict.fromkeys(behind, Edge.QUEUED), **node.needs}


def _point_to_point(
    waiter: Assessment, by_number: Mapping[int, Assessment], records: Mapping[int, Record]
) -> Waiters | None:
    """gloo records no send that was started and left, so these edges count as inferred."""
    number, wanted = waiter.rank.rank, _transfers(waiter, records)
    if not wanted or any(peer is None for _, peer in wanted):
        return None
    needs = [
        peer
        for operation, peer in wanted
        if peer is not None
        and not (
            peer in by_number
            and {(_OPPOSITE.get(operation), number), (_OPPOSITE.get(operation), None)}
            & set(_transfers(by_number[peer], records))
        )
    ]
    return Waiters([waiter], dict.fromkeys(needs, Edge.INFERRED))


def _transfers(
    assessment: Assessment, records: Mapping[int, Record]
) -> list[tuple[str, int | None]]:
    """Its unfinished sends and receives, each with its peer."""
    record = records.get(assessment.rank.rank)
    if record:
        calls = [record.history[position] for position in record.unfinished]
        if recorded := [(call.operation, call.peer) for call in calls if call.is_p2p]:
            return recorded
    operation = _transfer_in(assessment.stack)
    return [(operation, assessment.thread.peer)] if operation else []


@lru_cache(maxsize=64)
def _transfer_in(stack: Stack | None) -> str | None:
    call = meaning_of(stack).call
    return next((name for name in _OPPOSITE if name in call), None)
