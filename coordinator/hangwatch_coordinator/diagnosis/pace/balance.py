"""Which ranks do the others wait for? All step times are equal, so it is those that wait least.

That also holds through a chain of groups: a rank that is late only because it waits for another
has that wait in its own share.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from hangwatch_coordinator.catalog.gpu_clocks import is_held_back
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.timing import Balance, GpuUse, RankTime, TimeUse

_SMALLEST_GAP = 0.04
_MARGIN = 1.2
"""Standard errors, beyond what the lowest of so many equal ranks would reach by chance."""
_MOST_NODES, _SHARE_OF_TWO_NODES = 2, 1 / 8
"""More laggards than this are a part of the job that has more to do."""
_MANY_WAITS = 9
_ALIKE = 2 / 3
_BUSY_GPU = 0.7
_MOSTLY = 0.8


def find_balance(job: Job) -> Balance:
    times = job.timing.times
    uses = {time.rank: time.use for time in times if time.use}
    throttled = find_throttled(times)
    if len(uses) < 2:
        return throttled
    order = sorted(uses, key=lambda number: uses[number].waiting)
    usual = uses[order[len(order) // 2]]
    needed = math.sqrt(2 * math.log(max(3, len(uses)))) + _MARGIN
    widest, laggards = usual.waiting - uses[order[0]].waiting, []
    for number in order[: len(order) // 2]:
        if usual.waiting - uses[number].waiting < max(_SMALLEST_GAP, widest / 2):
            break
        if _significance(uses[number], usual) >= needed:
            laggards.append(number)
    alike = (
        [n for n in order if usual.waiting - uses[n].waiting > _ALIKE * widest] if laggards else []
    )
    if len(alike) > max(len(laggards), _SHARE_OF_TWO_NODES * len(order)):
        laggards = alike  # Many are behind, and only the unluckiest of them stood out.
    if len(laggards) > 1:
        behind = [n for n in order if usual.waiting - uses[n].waiting >= widest / 2]
        laggards = _with_neighbours(laggards, behind, job)
    if laggards and widest > (throttled.lost or 0):
        return Balance(usual.waiting - uses[laggards[0]].waiting, tuple(laggards))
    if throttled.laggards:
        return throttled
    # A rank that waits for its GPU may be waiting for that GPU's own work, which is no loss.
    has_gpus = bool(job.ranks and job.ranks[0].gpus)
    return Balance(None if has_gpus else usual.waiting)


def error_of_gap(one: TimeUse, other: TimeUse) -> float:
    """The standard error of the difference between two waiting shares.

    One long pause makes it as large as the difference itself, and many steps make it small.
    """
    return min(
        math.hypot(one.wait_error, other.wait_error), math.hypot(one.work_error, other.work_error)
    )


def are_few(laggards: Collection[int], job: Job) -> bool:
    """Whether they are one rank or one node's, and not, say, every replica of a pipeline stage."""
    nodes = {rank.node for rank in job.ranks if rank.rank in laggards}
    is_small = len(nodes) <= _MOST_NODES and len(laggards) <= _SHARE_OF_TWO_NODES * job.world_size
    return len(nodes) == 1 or is_small


def find_throttled(times: Collection[RankTime]) -> Balance:
    """Under NCCL every host waits alike for a slow GPU, so only its clock can show it."""
    gpus = {time.rank: time.gpu for time in times if time.gpu and time.gpu.clock_mhz}
    if len(gpus) < 2:
        return Balance()
    usual = usual_gpu(gpus.values())
    losses = {number: loss_to_clock(gpu, usual) for number, gpu in gpus.items()}
    return _worst_of(losses)


def usual_gpu(gpus: Collection[GpuUse]) -> GpuUse:
    return sorted(gpus, key=lambda gpu: gpu.clock_mhz)[len(gpus) // 2]


def loss_to_clock(gpu: GpuUse, usual: GpuUse) -> float:
    """At most: work that is bound by memory does not go faster with the clock."""
    has_lower_limit = gpu.power_limit_watts < usual.power_limit_watts
    is_throttled = gpu.throttled >= _MOSTLY and is_held_back(gpu.throttle_reasons, has_lower_limit)
    if not is_throttled or gpu.busy < _BUSY_GPU or not usual.clock_mhz:
        return 0.0
    return gpu.busy * max(0.0, 1 - gpu.clock_mhz / usual.clock_mhz)


def peers_of(laggards: Collection[int], times: Sequence[RankTime], count: int) -> list[int]:
    """The most ordinary ranks, to compare the laggards with.

    They are from the middle up, since laggards that have not stood out yet lie below it.
    """
    shares = {
        time.rank: time.use.waiting if time.use else 0.0
        for time in times
        if time.rank not in laggards
    }
    return sorted(shares, key=shares.__getitem__)[: len(shares) // 2 + count][-count:]


def _with_neighbours(laggards: list[int], behind: list[int], job: Job) -> list[int]:
    """Where two ranks of a node stand out, its others need only be behind."""
    nodes = {rank.rank: rank.node for rank in job.ranks}
    counts, known = Counter(map(nodes.get, laggards)), set(laggards)
    return [*laggards, *(n for n in behind if n not in known and counts[nodes.get(n)] > 1)]


def _worst_of(losses: Mapping[int, float]) -> Balance:
    worst = max(losses.values())
    if worst < _SMALLEST_GAP:
        return Balance()
    ranks = sorted((n for n, loss in losses.items() if loss >= worst / 2), key=lambda n: -losses[n])
    return Balance(worst, tuple(ranks), is_gpu_throttled=True)


def _significance(own: TimeUse, usual: TimeUse) -> float:
    """Compares square roots: a share near 0 varies less, so it is further from its peers'."""
    distance = 2 * math.sqrt(usual.waiting) * (math.sqrt(usual.waiting) - math.sqrt(own.waiting))
    error = min(error_of_gap(own, usual), math.hypot(_error_of(own), _error_of(usual)))
    return distance / max(error, 1e-3)


def _error_of(use: TimeUse) -> float:
    """Of its waiting share. Among many waits, a longer one also leaves less time for the others."""
    are_many = use.wait_error * math.sqrt(_MANY_WAITS) < use.waiting
    return use.wait_error * (1 - use.waiting if are_many else 1)
