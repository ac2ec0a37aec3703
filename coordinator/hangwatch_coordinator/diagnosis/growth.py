"""Memory that grows step after step toward a limit."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hangwatch_coordinator.diagnosis import phrases
from hangwatch_coordinator.diagnosis.finding import Culprit, Finding
from hangwatch_coordinator.evidence import Memory, Part, Point, Rank
from hangwatch_coordinator.stacks import Stack
from hangwatch_coordinator.wording import agree, duration, sentence, size

WARN_WITHIN_S = 1800.0
_SHORTEST_S = 15.0
_ENOUGH_S = 600.0
_SEEN_SHARE = 0.75
"""Growth must have lasted this share of the time that it has left: ramps level off, leaks do
not.
"""
_QUARTERS = 4

PER_STEP = (
    "Something keeps a tensor from every step, most often a loss that is summed or stored with "
    "its graph.",
    "Use `loss.item()` or `.detach()` for whatever outlives the step.",
)
IN_WORKERS = (
    "The dataset caches what it loads, or the workers copy its Python objects page by page as "
    "they read them.",
    "Bound the cache, keep large lists in NumPy or Arrow arrays, or use fewer workers.",
)


class Trend(NamedTuple):
    points: Sequence[Point]
    bytes_per_s: float


class Share(NamedTuple):
    """How much one rank holds, or has gained."""

    rank: int
    own_bytes: float
    workers_bytes: float

    @property
    def total_bytes(self) -> float:
        return self.own_bytes + self.workers_bytes


def shares(part: Part, point: Point, before: Point | None = None) -> list[Share]:
    """The largest first."""
    values = list(point.values)
    if before:
        values = [now - then for now, then in zip(values, before.values, strict=False)]
    found = map(Share, part.ranks, values[0::4], values[1::4])
    return sorted(found, key=lambda share: -share.total_bytes)


def steady_trend(history: Sequence[Point]) -> Trend | None:
    """The longest stretch up to now in which memory rose evenly while the job trained."""
    if len(history) < 2 * _QUARTERS:
        return None
    last = history[-1]
    span_s = min(last.at - history[0].at, 2 * WARN_WITHIN_S)
    while span_s >= _SHORTEST_S:
        points = [point for point in history if point.at >= last.at - span_s]
        if (rate := _even_rise(points)) is not None:
            return Trend(points, rate)
        span_s /= 1.15
    return None


def _even_rise(points: Sequence[Point]) -> float | None:
    first, last = points[0], points[-1]
    span_s = last.at - first.at
    if len(points) < 2 * _QUARTERS or not first.training or not last.training:
        return None
    quarters: list[list[Point]] = [[] for _ in range(_QUARTERS)]
    for point in points:
        quarters[min(_QUARTERS - 1, int((point.at - first.at) / span_s * _QUARTERS))].append(point)
    if not all(quarter and any(point.training for point in quarter) for quarter in quarters):
        return None
    # The troughs, so that a saw-tooth counts only by what it fails to give back.
    lows = [min(quarter, key=lambda point: point.used_bytes) for quarter in quarters]
    rises = [b.used_bytes - a.used_bytes for a, b in itertools.pairwise(lows)]
    mean = sum(rises) / len(rises)
    if mean <= 0 or min(rises) < 0.6 * mean or last.used_bytes - lows[-1].used_bytes < 0.6 * mean:
        return None
    rate = (lows[-1].used_bytes - lows[1].used_bytes) / (lows[-1].at - lows[1].at)
    recent = [point for point in points if point.at >= last.at - max(4, span_s / 10)]
    gained = last.used_bytes - min(point.used_bytes for point in recent)
    if gained < 0.3 * rate * (last.at - recent[0].at):
        return None
    fitted = statistics.linear_regression(
        [p.at - first.at for p in points], [p.used_bytes for p in points]
    ).slope
    return fitted if 0.75 * rate < fitted < 1.25 * rate else rate


def find_growth(part: Part, ranks: Mapping[int, Rank]) -> Finding | None:
    memory, history = part.memory, part.history
    if memory is None or part.silent or not may_reach_limit(part):
        return None
    trend = steady_trend(history)
    last = history[-1]
    peak = max(point.used_bytes for point in history)
    # Below an earlier peak, this may be one more tooth of a saw.
    if trend is None or last.used_bytes < peak - 2 * trend.bytes_per_s:
        return None
    left_s = max(0.0, (memory.limit_bytes - last.used_bytes) / trend.bytes_per_s)
    first = trend.points[0]
    if left_s > WARN_WITHIN_S or last.at - first.at < min(_ENOUGH_S, _SEEN_SHARE * left_s):
        return None
    return _finding(part, memory, ranks, trend, left_s)


def may_reach_limit(part: Part) -> bool:
    """A test cheap enough for thousands of nodes on every round."""
    history, memory = part.history, part.memory
    if memory is None or len(history) < 2 * _QUARTERS:
        return False
    last = history[-1]
    left = memory.limit_bytes - last.used_bytes
    return any(
        (last.used_bytes - point.used_bytes) * 2 * WARN_WITHIN_S
        > max(left, 0) * (last.at - point.at)
        for point in (history[-2 * _QUARTERS], history[len(history) // 2])
    )


def limit_name(memory: Memory) -> str:
    if memory.scope == "host":
        return f"the host's {size(memory.limit_bytes)}"
    if memory.scope.startswith("cgroup "):
        return f"the {size(memory.limit_bytes)} limit of {memory.scope}"
    return f"the {size(memory.limit_bytes)} {memory.scope} limit"


def steps_per_s(points: Sequence[Point]) -> float | None:
    """From the moments at which a new step was seen. None across the end of an epoch."""
    seen = [
        (b.at, b.step)
        for a, b in itertools.pairwise(points)
        if b.step is not None and b.step != a.step
    ]
    if len(seen) < 2 or any(a[1] > b[1] + 1 for a, b in itertools.pairwise(seen)):
        return None
    return max(0, seen[-1][1] - seen[0][1]) / (seen[-1][0] - seen[0][0]) or None


def growing_stack(rank: Rank, *, in_workers: bool) -> tuple[int, Stack | None]:
    """The pid and last stack of the process that holds the memory."""
    if in_workers and rank.children:
        worker = max(rank.children, key=lambda child: child.own_bytes)
        if worker.threads[0].stack and worker.threads[0].stack.user_frame:
            return worker.pid, worker.threads[0].stack
    return rank.process.pid, rank.process.threads[0].stack


def _finding(
    part: Part, memory: Memory, ranks: Mapping[int, Rank], trend: Trend, left_s: float
) -> Finding:
    first, last = trend.points[0], trend.points[-1]
    gains = shares(part, last, first)
    gained = last.used_bytes - first.used_bytes
    growers = [
        gain
        for gain in gains
        if gain.total_bytes >= gains[0].total_bytes / 2 and gain.rank in ranks
    ]
    in_workers = sum(g.workers_bytes for g in growers) > sum(g.own_bytes for g in growers)
    speed = steps_per_s(trend.points)
    rate = (
        f"{size(trend.bytes_per_s / speed)} a step"
        if speed
        else f"{size(trend.bytes_per_s)} a second"
    )
    finding = Finding("memory", "growth", "likely", [], first.at, part=part, seconds_left=left_s)
    if sum(gain.total_bytes for gain in gains) < 0.3 * gained or not growers:
        subject = f"memory on {part.node} grows"
        if (
            any(ranks[number].workers for number in part.ranks if number in ranks)
            and not memory.others
        ):
            finding.likely, finding.next = [IN_WORKERS[0]], [IN_WORKERS[1]]
        else:
            finding.likely = [
                "The ranks themselves do not grow: another process does, or files in /dev/shm or "
                "another tmpfs."
            ]
            finding.next = ["Look at the largest processes under that limit, and at `df /dev/shm`."]
    else:
        named = phrases.who([ranks[gain.rank] for gain in growers])
        subject = (
            f"the workers of {named} grow"
            if in_workers
            else f"{named} {agree(len(growers), 'grows', 'together grow')}"
        )
        likely, todo = IN_WORKERS if in_workers else PER_STEP
        finding.likely, finding.next = [likely], [todo]
        for gain in growers:
            pid, stack = growing_stack(ranks[gain.rank], in_workers=in_workers)
            finding.culprits.append(
                Culprit(ranks[gain.rank], pid, stack.user_frame if stack else None)
            )
    near = (
        f", near step {round(last.step + speed * left_s, -1):,.0f}"
        if speed and last.step is not None
        else ""
    )
    finding.summary = sentence(
        f"{subject} {rate}; {limit_name(memory)} will be reached in about {duration(left_s)}{near}"
    )
    finding.observed = [
        f"{size(last.used_bytes)} is in use, without page cache: {size(gained)} more than "
        f"{duration(last.at - first.at)} ago."
    ]
    finding.observed += other_holders(memory)
    return finding


def other_holders(memory: Memory) -> list[str]:
    return [
        f"{holder.name} (pid {holder.pid}), which is not a rank or a worker, holds "
        f"{size(holder.bytes)}."
        for holder in memory.others[:2]
        if holder.bytes > 0.2 * memory.limit_bytes
    ]
