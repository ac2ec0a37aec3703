"""Applies the schedule to a job's dumps: which are due, and which of those come first."""

from collections import Counter
from collections.abc import Sequence

from hangwatch_agent.tracking import schedule
from hangwatch_agent.tracking.processes.process import ProcessTracker
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.sampling.sampler import Sampler
from hangwatch_agent.tracking.schedule import SCHEDULE, Priority, State

_CHILD_WEIGHT = 0.5
"""A child's dump weighs this much against a rank's, if no other rank or child waits as it does."""
_SHORT_OF_MEMORY = SCHEDULE[State.SHORT_OF_MEMORY]


def plan_dumps(
    ranks: Sequence[RankTracker], sampler: Sampler, now: float, *, memory_climbs: bool
) -> None:
    """Queue the dumps that are due, and withdraw the others.

    Ranks come before their children, and whatever is unlike its peers before the rest.
    """
    places = Counter(map(_place, ranks))
    for rank in ranks:
        growing = rank.growing_pids if memory_climbs else set()
        sampler.schedule(rank.process, _rank_priority(rank, now, grows=rank.pid in growing))
        is_paused = rank.progress.is_in_unusual_pause(now)
        is_paused &= rank.progress.idle_s(now) > schedule.CHILD_DUMP_AFTER_S
        if not (is_paused or growing):
            sampler.withdraw(rank.children.trackers.values())
            continue
        alike, children = places[_place(rank)], rank.children.python()
        waits = Counter(child.main.view for child in children)
        for child in children:
            is_odd = 2 * alike <= len(ranks) or _is_engine(rank, child)
            priority = _child_priority(rank, child, now, is_odd=is_odd) if is_paused else None
            if child.pid in growing and _is_due(child, _SHORT_OF_MEMORY.child_dump.least_s, now):
                priority = max(priority or Priority.ROUTINE, _SHORT_OF_MEMORY.priority)
            sampler.schedule(child, priority, _CHILD_WEIGHT / alike / waits[child.main.view])


def _place(rank: RankTracker) -> tuple[str, int] | None:
    stack = rank.process.main.stack
    return (stack[0].file, stack[0].line) if stack else None


def _is_engine(rank: RankTracker, child: ProcessTracker) -> bool:
    return rank.role.engine is not None and child.pid == rank.role.engine.pid


def _is_due(process: ProcessTracker, interval_s: float, now: float) -> bool:
    return now - process.attempted_at >= interval_s - schedule.SLACK_S


def _rank_priority(rank: RankTracker, now: float, *, grows: bool) -> Priority | None:
    """Return the priority of the rank's dump, or None if none is due."""
    process, row = rank.process, SCHEDULE[rank.state]
    interval_s, priority = row.dump.after(rank.state_s), row.priority
    if process.stack_error:
        return Priority.NEEDED if _is_due(process, schedule.FAILING_DUMP_S, now) else None
    if not process.attempted_at or process.should_retry:
        interval_s, priority = schedule.RETRY_DUMP_S, Priority.NEEDED
    elif grows:
        interval_s, priority = _SHORT_OF_MEMORY.dump.least_s, _SHORT_OF_MEMORY.priority
    elif process.main.stack and not any(each.ran_since_sample for each in process.python_threads):
        return None
    if priority is Priority.NEEDED and rank.is_in_new_pause(now):
        priority = Priority.URGENT
    return priority if _is_due(process, interval_s, now) else None


def _child_priority(
    rank: RankTracker, child: ProcessTracker, now: float, *, is_odd: bool
) -> Priority | None:
    """Return the priority of the dump of a paused rank's child, or None if none is due."""
    every, main = SCHEDULE[rank.state].child_dump, child.main
    is_repeat = main.sampled_at > rank.progress.worked_at
    # An idle worker wakes every few seconds, only to go back to the pipe that brings its work.
    is_unchanged = is_repeat and not (main.has_changed_since_sample or child.should_retry)
    is_idle = is_unchanged and (main.view.target == "pipe" or not is_odd)
    interval_s = every.most_s if is_idle else every.after(rank.state_s)
    if not (_is_due(child, interval_s, now) and (main.ran_since_sample or child.should_retry)):
        return None
    if is_repeat:
        return Priority.NEEDED if is_odd else Priority.ROUTINE
    return Priority.URGENT if is_odd else Priority.NEEDED
