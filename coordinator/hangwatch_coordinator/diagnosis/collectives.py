"""Compares the ranks' Flight Recorder entries."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.assess import Assessment
from hangwatch_coordinator.evidence import Collective
from hangwatch_coordinator.wording import ranks_phrase

# The others take different sizes on different ranks by design.
_SAME_SHAPE = (
    "all_reduce",
    "allreduce",
    "broadcast",
    "reduce",
    "_all_gather_base",
    "_reduce_scatter_base",
)
_SHOWN = 3


class Mismatch(NamedTuple):
    camps: list[list[Assessment]]
    """The ranks that agree with one another, the largest camp first."""
    descriptions: list[str]


def find_mismatch(assessments: Sequence[Assessment]) -> Mismatch | None:
    """Proof that the pending collectives can never complete, if the records hold any."""
    if not all(assessment.rank.collectives for assessment in assessments):
        return None
    groups: dict[str, list[tuple[Assessment, Collective]]] = defaultdict(list)
    camps: dict[tuple[object, ...], list[Assessment]] = defaultdict(list)
    for assessment in assessments:
        for collective in assessment.rank.collectives:
            groups[collective.group].append((assessment, collective))
    descriptions, disputed = [], set()
    for name, members in sorted(groups.items()):
        sequence = min((c.sequence for _, c in members if c.pending), default=None)
        if sequence is None:
            continue
        calls: dict[str, list[int]] = defaultdict(list)
        for assessment, collective in members:
            if collective.last_sequence < sequence:
                calls["never called it"].append(assessment.rank.rank)
            elif collective.sequence == sequence and collective.pending:
                calls[f"called {_call(collective)}"].append(assessment.rank.rank)
        if len(calls) > 1:
            disputed.add(name)
            parts = sorted(calls.items(), key=lambda item: (len(item[1]), item[0]))[:_SHOWN]
            told = "; ".join(f"{ranks_phrase(ranks)} {call}" for call, ranks in parts)
            descriptions.append(f"collective {sequence} on group {name}: {told}")
    if not descriptions:
        return None
    for assessment in assessments:
        pending = [c for c in assessment.rank.collectives if c.pending and c.group in disputed]
        camps[tuple(sorted((c.group, c.sequence, _call(c)) for c in pending))].append(assessment)
    return Mismatch(sorted(camps.values(), key=len, reverse=True), descriptions[:_SHOWN])


def _call(collective: Collective) -> str:
    if collective.shape and collective.operation in _SAME_SHAPE:
        return f"{collective.operation} of {collective.shape}"
    return collective.operation
