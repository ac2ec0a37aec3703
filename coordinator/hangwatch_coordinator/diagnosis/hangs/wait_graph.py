"""Who waits for whom, and where those waits end.

Ranks that wait in the same collective share one node, so the graph grows with the job and not with
its square.
"""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hangwatch_coordinator.diagnosis.calls.collectives import match, match_collectives
from hangwatch_coordinator.diagnosis.calls.group_setup import ranks_awaited_by_creator
from hangwatch_coordinator.diagnosis.calls.present_calls import PresentCalls, present_calls
from hangwatch_coordinator.diagnosis.calls.transfers import RankCalls, needs_of_transfers
from hangwatch_coordinator.diagnosis.ranks.stack_groups import are_alternatives
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.collectives import Edge, MatchedCollective, UnmatchedTransfer
from hangwatch_coordinator.model.records import Call, Group, GroupKey, Record
from hangwatch_coordinator.model.terms import Activity

_NO_CALLS = PresentCalls()


@dataclass(eq=False)
class Waiters:
    """A node of the graph: the ranks that wait in one call, with an edge to each that they need."""

    members: list[Assessment]
    needs: Mapping[int, Edge] | None
    """None if that is not known, and may be any rank. Empty if all that it needs have arrived."""
    collective: MatchedCollective | None = None
    transfers: Sequence[UnmatchedTransfer] = ()

    @property
    def ranks(self) -> list[int]:
        return [member.rank.rank for member in self.members]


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


def build_wait_graph(
    assessments: Sequence[Assessment], records: Mapping[int, Record], *, posted_hold: bool = False
) -> WaitGraph:
    """`present_calls` explains `posted_hold`."""
    matched = match_collectives(records)
    graph = WaitGraph([], [each for each in matched.values() if each.has_unequal_sizes], {})
    by_number = {each.rank.rank: each for each in assessments}
    ranks = {n: _rank_calls(each, records.get(n), posted_hold) for n, each in by_number.items()}
    shared: dict[tuple[GroupKey, int, bool], Waiters] = {}
    creating: dict[tuple[Group, int], Waiters] = {}
    not_creating = {number: record for number, record in records.items() if not record.joining}
    unknown = Waiters([], None)
    for number, (each, record, present) in ranks.items():
        if each.activity is not Activity.WAITING:
            continue
        if record and record.joining:
            if (new_group := (record.joining, record.creation_count)) not in creating:
                awaited = ranks_awaited_by_creator(record, not_creating)
                creating[new_group] = Waiters([], dict.fromkeys(awaited, Edge.RECORDED) or None)
            creating[new_group].members.append(each)
        elif record and present.awaited and not record.history[present.awaited[0]].is_p2p:
            position = present.awaited[0]
            call, sequence = record.history[position], record.history.sequences[position]
            group, graph.calls[number] = record.groups[call.group], call
            if (key := (group.key, sequence, present.is_sure)) not in shared:
                collective = matched.get(key[:2]) or match(group, sequence, records)
                shared[key] = _in_collective(collective, each, by_number, is_sure=present.is_sure)
            shared[key].members.append(each)
        elif transfers := needs_of_transfers(ranks[number], ranks):
            graph.nodes.append(Waiters([each], transfers.needs, transfers=transfers.unmatched))
            if transfers.unmatched:
                graph.calls[number] = transfers.unmatched[0].call
        else:
            unknown.members.append(each)
    for node in shared.values():
        _add_queued(node, graph.calls)
    graph.nodes += [*shared.values(), *creating.values(), *([unknown] if unknown.members else [])]
    return graph


def _rank_calls(assessment: Assessment, record: Record | None, posted_hold: bool) -> RankCalls:
    present = present_calls(assessment, record, posted_hold=posted_hold) if record else _NO_CALLS
    return RankCalls(assessment, record, present)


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
    if collective and collective.group.on_stream and node.needs is not None:
        callers = {number for made in collective.calls for number in made.ranks}
        behind = sorted(filter(awaited.__contains__, callers - here - collective.finished))
        node.needs = {**dict.fromkeys(behind, Edge.QUEUED), **node.needs}
