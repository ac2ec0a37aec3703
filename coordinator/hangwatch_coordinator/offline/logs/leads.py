"""Finds the ranks that a log's timeouts point at, other than by their silence."""

from collections import defaultdict
from collections.abc import Mapping

from hangwatch_coordinator.model.saved import Clue, Lead
from hangwatch_coordinator.offline.logs.events import NcclTimeout
from hangwatch_coordinator.offline.logs.ranks import LoggedRank


def lead_of(ranks: Mapping[int, LoggedRank]) -> Lead | None:
    timed_out = {number for number, each in ranks.items() if each.timed_out_at}
    named = {
        n for number, each in ranks.items() if each.raised for n in each.raised.awaited(number)
    }
    late = [number for number, each in ranks.items() if each.has_lost_peer and timed_out]
    found = {Clue.NAMED: sorted(named - timed_out), Clue.BEHIND: _behind(ranks), Clue.LATE: late}
    return next((Lead(clue, numbers) for clue, numbers in found.items() if numbers), None)


def _behind(ranks: Mapping[int, LoggedRank]) -> list[int]:
    """The few that timed out in an earlier call than all others, on one group."""
    timeouts = {number: each.timeout for number, each in ranks.items() if each.timeout}
    groups = set(groups_of(timeouts).values())
    if len(groups) != 1 or not all(groups):
        return []
    numbers = [n for each in timeouts.values() if (n := each.collective_number) is not None]
    if len(numbers) < len(timeouts):
        return []
    lowest = min(numbers)
    behind = [number for number, each in timeouts.items() if each.sequence == lowest]
    return behind if 2 * len(behind) < len(timeouts) else []


def groups_of(timeouts: Mapping[int, NcclTimeout]) -> dict[int, str]:
    """By rank, the group of the call. Empty unless the log shows which ranks share it."""
    # With no group in the log, only equal numbers show that the calls are on one.
    is_one_call = len({each.sequence for each in timeouts.values()}) == 1
    groups = {n: each.group or ("?" if is_one_call else "") for n, each in timeouts.items()}
    # In torch 2.3 each rank numbers its own groups, so one number may stand for several.
    places = defaultdict(list)
    for number, each in timeouts.items():
        if each.rank_in_group is not None:
            places[groups[number]].append(each.rank_in_group)
    unclear = {group for group, each in places.items() if len(set(each)) < len(each)}
    return {number: "" if group in unclear else group for number, group in groups.items()}
