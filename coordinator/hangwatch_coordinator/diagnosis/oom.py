"""Who took the memory when the kernel killed a process, and in which of the usual ways."""

from collections.abc import Mapping, Sequence

from hangwatch_coordinator.diagnosis import growth, phrases
from hangwatch_coordinator.diagnosis.finding import Culprit, Finding
from hangwatch_coordinator.evidence import Exit, Part, Point, Rank
from hangwatch_coordinator.wording import duration, sentence, size

_SPIKE_S = 30.0
_STANDS_OUT = 1.2
_IMMINENT_S = 10.0

_SPIKE = (
    "Something large was being loaded: a second model, a checkpoint, or state offloaded to "
    "the CPU.",
    "Free the old copy first, load with `mmap=True` or on one rank at a time, or ask for "
    "more memory.",
)
_TOO_SMALL = (
    "The job needs more host memory than it has. GPU memory and batch size are not the cause.",
    "Ask for more memory, or use fewer ranks or DataLoader workers on each node.",
)


def explain_oom(victim: Rank, killed: Exit, part: Part, ranks: Mapping[int, Rank]) -> Finding:
    is_worker = killed.pid != victim.process.pid
    named = phrases.who([victim])
    if is_worker:
        kind = "DataLoader worker" if killed.name == "pt_data_worker" else f"child {killed.name}"
        named = f"{kind} {killed.pid} of {named}"
    confidence = killed.oom if killed.oom in ("likely", "certain") else "likely"
    finding = Finding(
        "death",
        "oom_kill",
        "certain" if confidence == "certain" else "likely",
        [],
        killed.at,
        part=part,
    )
    reached = f": {growth.limit_name(part.memory)} ran out" if part.memory else ""
    finding.summary = sentence(f"the kernel killed {named} for lack of host memory{reached}")
    finding.observed.append(sentence(killed.oom_proof))
    _blame_holder(finding, victim, killed, part, ranks)
    return finding


def infer_oom(part: Part, ranks: Mapping[int, Rank]) -> Finding | None:
    """A kill that takes the whole container takes its agent too, and leaves only the trend."""
    memory, history = part.memory, part.history
    if (
        memory is None
        or len(history) < 3
        or not (memory.kills_group or memory.scope in ("container", "pod"))
    ):
        return None
    last = history[-1]
    rate = max(
        (last.used_bytes - p.used_bytes) / (last.at - p.at)
        for p in history[-6:-1]
        if p.at < last.at
    )
    if rate <= 0 or memory.limit_bytes - last.used_bytes > rate * _IMMINENT_S:
        return None
    largest = ranks.get(growth.shares(part, last)[0].rank)
    if largest is None:
        return None
    finding = Finding("death", "oom_kill", "likely", [], part.heard_at, part=part)
    finding.summary = (
        f"The container on {part.node} was probably killed for memory, with its agent. This is "
        "inferred: "
        f"it fell silent at {size(last.used_bytes)} and rising, against "
        f"{growth.limit_name(memory)}."
    )
    _blame_holder(finding, largest, None, part, ranks)
    finding.next.append(
        "To confirm it, look for OOMKilled in `kubectl describe pod` or `docker inspect`."
    )
    return finding


def until_peak(history: Sequence[Point], killed_at: float) -> list[Point]:
    """The last readings may have been taken while the victim's memory was being freed."""
    before = [point for point in history if point.at <= killed_at]
    peak = max(reversed(before[-3:]), key=lambda point: point.used_bytes, default=None)
    return [point for point in before if peak and point.at <= peak.at]


def _blame_holder(
    finding: Finding, victim: Rank, killed: Exit | None, part: Part, ranks: Mapping[int, Rank]
) -> None:
    history = until_peak(part.history, finding.since)
    holder, in_workers, advice = (
        victim,
        bool(killed and killed.pid != victim.process.pid),
        _TOO_SMALL,
    )
    outsider = max((h.bytes for h in part.memory.others), default=0) if part.memory else 0
    if history:
        held = growth.shares(part, history[-1])
        stands_out = len(held) == 1 or held[0].total_bytes > _STANDS_OUT * held[1].total_bytes
        holder = ranks.get(held[0].rank, victim) if stands_out else victim
        share = next((s for s in held if s.rank == holder.rank), held[0])
        if outsider > max(held[0].total_bytes, sum(s.total_bytes for s in held) / 2):
            holder, advice = (
                victim,
                (
                    "Another process took the memory, and the kernel picked this one.",
                    "Stop or limit that process, or give the job a memory limit of its own.",
                ),
            )
        else:
            in_workers, advice = _shape(finding, part, history, holder.rank, in_workers)
            workers = f", {size(share.workers_bytes)} of it in its workers" if in_workers else ""
            others = "" if stands_out else ", about as much as the other ranks on the node"
            finding.summary += (
                f" Rank {holder.rank} held {size(share.total_bytes)}{workers}{others}."
            )
    pid, stack = growth.growing_stack(holder, in_workers=in_workers)
    if (
        killed
        and holder is victim
        and killed.stack
        and killed.stack.user_frame
        and in_workers == (killed.pid != victim.process.pid)
    ):
        pid, stack = killed.pid, killed.stack
    frame = stack.user_frame if stack else None
    if advice is _SPIKE and frame:
        finding.summary += f" It was running {frame.place}."
    finding.culprits = [Culprit(holder, pid, frame)]
    finding.observed += growth.other_holders(part.memory) if part.memory else []
    finding.likely, finding.next = [advice[0]], [advice[1]]


def _shape(
    finding: Finding, part: Part, history: list[Point], number: int, in_workers: bool
) -> tuple[bool, tuple[str, str]]:
    """Whether the growth was in the rank's workers, and the advice for its shape."""
    last, trend = history[-1], growth.steady_trend(history)
    recent = [point for point in history if point.at > last.at - _SPIKE_S]
    low = min(point.used_bytes for point in recent)
    # Where the rise began: the last time that it was still near its low.
    start = next(p for p in reversed(recent) if p.used_bytes <= low + (last.used_bytes - low) / 10)
    settled = [p for p in recent if p.training and p.at <= start.at]
    first = trend.points[0] if trend else settled[-1] if settled else start
    gain = next((g for g in growth.shares(part, last, first) if g.rank == number), None)
    headroom = part.memory.limit_bytes - last.used_bytes if part.memory else 0
    if gain is None or gain.total_bytes < 0.05 * last.used_bytes:
        if headroom > 0.1 * last.used_bytes:
            finding.observed.append(
                f"{size(headroom)} was still free at the last reading, so the kill came from a "
                "sudden allocation."
            )
            return in_workers, _SPIKE
        return in_workers, _TOO_SMALL
    speed = growth.steps_per_s(trend.points) if trend else None
    per_step = f", {size(gain.total_bytes / (last.at - first.at) / speed)} a step" if speed else ""
    finding.observed.append(
        f"Rank {number} grew by {size(gain.total_bytes)} in the last "
        f"{duration(last.at - first.at)}{per_step}."
    )
    if gain.workers_bytes > gain.own_bytes:
        return True, growth.IN_WORKERS
    return False, growth.PER_STEP if trend else _SPIKE
