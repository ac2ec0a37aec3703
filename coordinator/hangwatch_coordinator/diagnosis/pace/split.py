"""Turns the samples of a few ranks into the parts of each second of their job.

A second is split as the usual rank spent it. Ranks that wait for one that saves, evaluates or still
starts count as doing so too.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from hangwatch_coordinator.catalog.phases import Phase, phase_of
from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.pace.gaps import exceeds_chance, sampling_error
from hangwatch_coordinator.diagnosis.pace.parts import Meaning, Site, StepUse, TrainingLoop, Use
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.time_spent import Part
from hangwatch_coordinator.model.timing import Sample

Seconds = dict[Use, float]
"""Some seconds, by what they went to."""

PART_OF_USE: dict[Use, Part] = {
    **{part: part for part in Part},
    **dict.fromkeys((StepUse.WORK, StepUse.SYNC), Part.TRAINING),
    **dict.fromkeys((StepUse.IO, StepUse.HELPER), Part.OTHER),
    StepUse.PEERS: Part.PEERS,
    StepUse.DATA: Part.DATA,
}
_SHARED_PAUSES = (Part.CHECKPOINT, Part.EVALUATION, Part.STARTUP, Part.OTHER)
_WAITS: tuple[Use, ...] = (Part.PEERS, StepUse.PEERS, StepUse.SYNC)


class Moment(NamedTuple):
    """A stretch of one rank's time, what it went to, and the stack that showed that."""

    start_s: float
    end_s: float
    use: Use
    stack: Stack
    is_before_loop: bool


class Second(NamedTuple):
    """One second of a job."""

    ranks: dict[int, Seconds]
    stacks: dict[tuple[Use, Stack], float]
    """The seconds of all ranks together, by their stacks."""
    samples: list[int]
    """The rank of each sample that ended in it."""


class StepShares(NamedTuple):
    """Sums over the time that one rank has spent within its steps."""

    samples: float = 0.0
    seconds: float = 0.0
    waiting_s: float = 0.0
    sync_s: float = 0.0

    def plus(self, other: "StepShares", weight: float = 1.0) -> "StepShares":
        return StepShares(*(mine + weight * its for mine, its in zip(self, other, strict=True)))


class Lateness(NamedTuple):
    """The ranks that the others wait for in each step, and what that makes of their waits."""

    ranks: Collection[int] = ()
    """Their own seconds do not stand for the job's."""
    share_of_sync: float = 0.0
    """The share of the others' backward passes and waits for the GPU that is a wait for these."""


def moments_of(
    samples: Sequence[Sample], loop: TrainingLoop, starting_since_s: float | None, step_s: float
) -> list[Moment]:
    """Return what each of one rank's samples went to.

    `starting_since_s` is the end of the sample before these, if the rank had not trained by then.
    """
    meanings = [loop.meaning_of(each.stack, each.wait) for each in samples]
    pauses = _sites_of_pauses(samples, meanings, step_s)
    moments = []
    for (end_s, seconds, stack, _), meaning in zip(samples, meanings, strict=True):
        use = meaning.pause if meaning.pause and meaning.site in pauses else meaning.use
        start_s = end_s - seconds
        if starting_since_s is not None:
            if meaning.is_in_loop or start_s - starting_since_s > limits.UNSEEN_START_UP_S:
                starting_since_s = None
            else:
                is_evaluation = phase_of(stack) is Phase.EVALUATE
                use = Part.EVALUATION if is_evaluation else Part.STARTUP
                start_s, starting_since_s = starting_since_s, end_s
        moments.append(Moment(start_s, end_s, use, stack, starting_since_s is not None))
    return moments


def seconds_of(moments: Mapping[int, Iterable[Moment]], has_gpus: bool) -> dict[int, Second]:
    """Return the job's seconds by their numbers, with each wait for a pause counted as that pause.

    On a GPU, a host that is in a collective also waits for its own GPU's work.
    """
    seconds: dict[int, Second] = defaultdict(lambda: Second({}, defaultdict(float), []))
    for rank, of_rank in moments.items():
        for start_s, end_s, use, stack, _ in of_rank:
            use = StepUse.SYNC if has_gpus and use is StepUse.PEERS else use
            seconds[int(end_s)].samples.append(rank)
            for number in range(int(max(0.0, start_s)), math.ceil(end_s)):
                overlap_s = min(end_s, number + 1) - max(start_s, number)
                own = seconds[number].ranks.setdefault(rank, defaultdict(float))
                own[use] += overlap_s
                seconds[number].stacks[use, stack] += overlap_s
    for second in seconds.values():
        _join_pauses(second.ranks)
    return dict(seconds)


def step_shares(seconds: Collection[Second]) -> dict[int, StepShares]:
    """Return the sums of each rank over these seconds."""
    samples = Counter(rank for second in seconds for rank in second.samples)
    sums: dict[int, Seconds] = defaultdict(lambda: defaultdict(float))
    for rank, own in (each for second in seconds for each in second.ranks.items()):
        for use, amount in own.items():
            sums[rank][use] += amount
    shares = {}
    for rank, own in sums.items():
        in_steps_s, sync_s = sum(own[use] for use in StepUse), own[StepUse.SYNC]
        in_steps = samples[rank] * in_steps_s / (sum(own.values()) or 1)
        shares[rank] = StepShares(in_steps, in_steps_s, own[StepUse.PEERS] + sync_s, sync_s)
    return shares


def find_lateness(shares: Mapping[int, StepShares], lost_to_others: float) -> Lateness:
    """Return the sampled ranks that wait less than the usual one by more than chance.

    `lost_to_others` is the share of the job's time that it loses to ranks that are not sampled.
    """
    known = {rank: each for rank, each in shares.items() if each.samples >= 1}
    waiting = {rank: each.waiting_s / each.seconds for rank, each in known.items()}
    if not known:
        return Lateness()
    order = sorted(known, key=waiting.__getitem__)
    usual = known[order[len(order) // 2]]

    def is_late(rank: int) -> bool:
        own, its = waiting[rank], usual.waiting_s / usual.seconds
        error = sampling_error((own, its), (known[rank].samples, usual.samples))
        return its > own and exceeds_chance(
            its - own, error, among=len(known), margin=limits.LATE_MARGIN
        )

    late, sync = list(filter(is_late, order)), usual.sync_s / usual.seconds
    lost = lost_to_others - (usual.waiting_s - usual.sync_s) / usual.seconds
    if late:
        lost = max(lost, sync - known[late[0]].sync_s / known[late[0]].seconds)
    return Lateness(late, min(1.0, lost / sync) if lost > 0 and sync else 0.0)


def job_seconds(second: Second, lateness: Lateness) -> Seconds:
    """Return how the job spent a second, as far as any rank was sampled in it."""
    usual = [own for rank, own in second.ranks.items() if rank not in lateness.ranks]
    usual = usual or list(second.ranks.values())
    sampled_s = [sum(own.values()) for own in usual]
    scale = min(1.0, max(sampled_s)) / sum(sampled_s) if any(sampled_s) else 0.0
    found: Seconds = defaultdict(float)
    for own in usual:
        for use, seconds in own.items():
            found[use] += scale * seconds
    _move(found, (StepUse.SYNC,), StepUse.PEERS, lateness.share_of_sync * found[StepUse.SYNC])
    return found


def _sites_of_pauses(
    samples: Sequence[Sample], meanings: Sequence[Meaning], step_s: float
) -> set[Site]:
    """Return the sites at which a rank stays for longer than its steps take.

    The first sample of each stay is left out, since one sample shows no length.
    """
    stays: dict[Site, list[float]] = defaultdict(list)
    for site, stay in groupby(zip(meanings, samples, strict=True), lambda pair: pair[0].site):
        if site is not None:
            lengths_s = [sample.seconds for _, sample in stay]
            stays[site].append(
                sum(lengths_s[1:]) or (lengths_s[0] >= limits.PAUSE_S) * lengths_s[0]
            )
    least_s = max(limits.SHORTEST_PAUSE_S, limits.SHORTEST_PAUSE_STEPS * step_s)
    return {site for site, lengths_s in stays.items() if fmean(lengths_s) >= least_s}


def _join_pauses(ranks: dict[int, Seconds]) -> None:
    """Count the waits of each rank towards the pauses that other ranks make in the same second.

    Work of an unknown kind is the job's own if its first rank does it, and else a wait for a peer.
    """
    if len(ranks) < 2 or all(own.keys().isdisjoint(_SHARED_PAUSES) for own in ranks.values()):
        return
    first = ranks[min(ranks)]
    longest = {part: max(own[part] for own in ranks.values()) for part in _SHARED_PAUSES}
    first_other_s = first[Part.OTHER]
    late_s = min(longest[Part.OTHER] - first_other_s, sum(first[use] for use in _WAITS))
    longest[Part.OTHER] = first_other_s
    for own in ranks.values():
        for part, seconds in longest.items():
            _move(own, _WAITS, part, seconds - own[part])
        _move(own, (Part.OTHER, *_WAITS[1:]), Part.PEERS, late_s - own[Part.PEERS])


def _move(seconds: Seconds, sources: Sequence[Use], target: Use, most_s: float) -> None:
    for source in sources:
        if (moved_s := min(most_s, seconds[source])) > 0:
            seconds[source] -= moved_s
            seconds[target] += moved_s
            most_s -= moved_s
