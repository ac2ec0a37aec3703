"""Which of a rank's processes should be dumped now, and how much each dump matters."""

from collections import Counter

from hangwatch_agent.tracking.processes.process import ProcessTracker
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.ranks.schedule import detour_interval_s
from hangwatch_agent.tracking.sampling.sampler import Priority, StackSampler

_SLOW_INTERVAL_S = 10.0
"""Between dumps of a rank whose main thread sleeps, or whose dumps fail."""
_EARLY_S = 0.2
"""Rounds are not evenly spaced; without this slack a dump would often slip a whole round."""
_URGENT_DUMPS = 3
"""How many dumps it takes to tell, in a new pause, whether a thread that runs also moves."""
_CHILDREN_AFTER_S = 2.0
"""How long a rank must have shown no work before its children are dumped."""
_CHILD_INTERVAL_S = (3.0, 60.0)
"""The least and the most between dumps of a child. In between, a quarter of the pause so far."""
_SERVER_INTERVAL_S = 5.0
"""Between dumps of a server's processes. Only their stacks tell polling from work."""
_GROWING_CHILD_INTERVAL_S = 2.0
_CHILD_WEIGHT = 0.5
"""Of a child's dump against a rank's, if no other rank or child waits as it does."""
_SAME_MOMENT_S = 0.1
"""A change that is dated this close to a sample was found by that sample."""


def plan_dumps(
    ranks: list[RankTracker], sampler: StackSampler, now: float, *, memory_climbs: bool
) -> None:
    """Ranks come before their children, and whatever is unlike its peers before the rest."""
    places = Counter(map(_place, ranks))
    for rank in ranks:
        growing = rank.growing_pids if memory_climbs else set()
        sampler.schedule(rank.process, _rank_priority(rank, now, grows=rank.pid in growing))
        alike, children = places[_place(rank)], rank.children.python()
        waits = Counter(child.main.view for child in children)
        for child in children:
            priority = _child_priority(rank, child, now, is_odd=2 * alike <= len(ranks))
            if child.pid in growing and now - child.attempted_at > _GROWING_CHILD_INTERVAL_S:
                priority = max(priority or Priority.NEEDED, Priority.NEEDED)
            sampler.schedule(child, priority, _CHILD_WEIGHT / alike / waits[child.main.view])


def _place(rank: RankTracker) -> tuple[str, int] | None:
    stack = rank.process.main.stack
    return (stack[0].file, stack[0].line) if stack else None


def _rank_priority(rank: RankTracker, now: float, *, grows: bool) -> Priority | None:
    interval_s, priority = _rank_interval(rank, now, grows=grows)
    is_due = interval_s is not None and now - rank.process.attempted_at >= interval_s - _EARLY_S
    return priority if is_due else None


def _rank_interval(rank: RankTracker, now: float, *, grows: bool) -> tuple[float | None, Priority]:
    process, main, schedule = rank.process, rank.process.main, rank.schedule
    is_new_pause = schedule.in_doubt(now) and rank.dumps_in_pause < _URGENT_DUMPS
    wanted = Priority.URGENT if is_new_pause else Priority.NEEDED
    if process.stack_error:
        return _SLOW_INTERVAL_S, Priority.NEEDED
    if not process.attempted_at or process.should_retry or grows:
        return 1.0, wanted
    if rank.role.serves and main.ran_since_sample and not schedule.in_doubt(now):
        return _SERVER_INTERVAL_S, Priority.ROUTINE
    if schedule.is_lively:
        if rank.is_training and rank.baseline.wants_samples:
            return 1.0, Priority.ROUTINE
        if schedule.counts_stand is not None:
            left_calls_at = rank.probe.progress.changed_at if schedule.counts_stand else 0.0
            return detour_interval_s(now, left_calls_at), wanted
        counts_steps = process.counters.changed_at and not rank.gpus.active_at
        return detour_interval_s(now, rank.collective_at) if counts_steps else None, wanted
    changed_at = process.counters.changed_at
    has_just_moved = main.sampled_at - max(changed_at, main.place_since) < _SAME_MOMENT_S
    interval_s = schedule.interval_s(now, moving=has_just_moved and changed_at > 0)
    if interval_s is None or main.stack is None or main.ran_since_sample:
        return interval_s, wanted
    has_any_run = any(thread.ran_since_sample for thread in process.python_threads)
    return _SLOW_INTERVAL_S if has_any_run else None, Priority.ROUTINE


def _child_priority(
    rank: RankTracker, child: ProcessTracker, now: float, *, is_odd: bool
) -> Priority | None:
    calm_s, (least_s, most_s) = rank.schedule.calm_s(now), _CHILD_INTERVAL_S
    if rank.role.engine and child.pid == rank.role.engine.pid:
        most_s, is_odd = _SERVER_INTERVAL_S, True
    is_paused = rank.schedule.in_doubt(now) and calm_s > _CHILDREN_AFTER_S
    is_due = now - child.attempted_at > min(max(least_s, calm_s / 4), most_s)
    if not (is_paused and is_due and (child.main.ran_since_sample or child.should_retry)):
        return None
    if child.main.sampled_at > rank.schedule.lively_at:
        return Priority.NEEDED if is_odd else Priority.ROUTINE
    return Priority.URGENT if is_odd else Priority.NEEDED
