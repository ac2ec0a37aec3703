"""Finds the ranks that a job waits for, from the shares of time that agents always report."""

from collections import Counter
from collections.abc import Collection
from itertools import islice

from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.pace.gaps import loss_to_clock, stands_out
from hangwatch_coordinator.diagnosis.ranks.progress import called_at
from hangwatch_coordinator.model.evidence import NEVER, Job
from hangwatch_coordinator.model.timing import Balance, RankTime


def find_balance(job: Job, margin: float = limits.LAGGARD_MARGIN) -> Balance:
    """Return the share of its time that a job loses to waiting, and the ranks that cause that.

    `margin` says how sure that must be of a rank, as in `exceeds_chance`.
    """
    throttled = _find_throttled(job.timing.times)
    uses = {time.rank: time.use for time in job.timing.times if time.use}
    if len(uses) < 2:
        return throttled
    order = sorted(uses, key=lambda number: uses[number].waiting)
    usual = uses[order[len(order) // 2]]
    widest = usual.waiting - uses[order[0]].waiting
    least = max(limits.SMALLEST_GAP, widest / 2)
    behind = {n: gap for n in order if (gap := usual.waiting - uses[n].waiting) >= least}
    laggards = [n for n in behind if stands_out(uses[n], usual, among=len(uses), margin=margin)]
    alike = [number for number, gap in behind.items() if gap > limits.ALIKE_GAP * widest]
    if laggards and len(alike) > max(len(laggards), limits.MOST_SLOW_SHARE * len(order)):
        laggards = alike  # Many are behind, and only the unluckiest of them stood out.
    if len(laggards) > 1:
        laggards = _with_neighbours(laggards, behind, job)
    if laggards and widest > (throttled.lost or 0):
        return Balance(behind[laggards[0]], tuple(laggards))
    if throttled.laggards:
        return throttled
    # A rank that waits for its GPU may be waiting for that GPU's own work, which is no loss.
    has_gpus = bool(job.ranks and job.ranks[0].gpus)
    return Balance(None if has_gpus else usual.waiting)


def are_few(laggards: Collection[int], job: Job) -> bool:
    """Return whether these are one rank or one node's, and not every replica of some stage."""
    nodes = {rank.node for rank in job.ranks if rank.rank in laggards}
    is_small = len(laggards) <= limits.MOST_SLOW_SHARE * job.world_size
    return len(nodes) == 1 or (is_small and len(nodes) <= limits.MOST_SLOW_NODES)


def peers_of(laggards: Collection[int], job: Job, count: int) -> list[int]:
    """Return the most ordinary ranks, to compare the laggards with.

    They are from the middle up, since laggards that have not stood out yet lie below it. Where too
    few have been measured, others that make calls fill up, since the slow rank may be among those.
    """
    shares = {
        time.rank: time.use.waiting if time.use else 0.0
        for time in job.timing.times
        if time.rank not in laggards
    }
    ordinary = sorted(shares, key=shares.__getitem__)[: len(shares) // 2 + count][-count:]
    others = (rank for rank in job.ranks if rank.rank not in shares and rank.rank not in laggards)
    unmeasured = (r.rank for r in others if called_at(r) > NEVER and not r.process.stack_error)
    return [*ordinary, *islice(unmeasured, count - len(ordinary))]


def _find_throttled(times: Collection[RankTime]) -> Balance:
    """Return the loss to GPUs with low clocks. Under NCCL every host waits alike for those."""
    gpus = {time.rank: time.gpu for time in times if time.gpu and time.gpu.clock_mhz}
    if len(gpus) < 2:
        return Balance()
    usual = sorted(gpus.values(), key=lambda gpu: gpu.clock_mhz)[len(gpus) // 2]
    losses = {number: loss_to_clock(gpu, usual) for number, gpu in gpus.items()}
    worst = max(losses.values())
    if worst < limits.SMALLEST_GAP:
        return Balance()
    ranks = sorted((n for n, loss in losses.items() if loss >= worst / 2), key=lambda n: -losses[n])
    return Balance(worst, tuple(ranks))


def _with_neighbours(laggards: list[int], behind: Collection[int], job: Job) -> list[int]:
    """Add the ranks that are only behind, on each node where two ranks stand out."""
    nodes = {rank.rank: rank.node for rank in job.ranks}
    counts, known = Counter(map(nodes.get, laggards)), set(laggards)
    return [*laggards, *(n for n in behind if n not in known and counts[nodes.get(n)] > 1)]
