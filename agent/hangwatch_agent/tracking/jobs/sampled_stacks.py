"""Sums up a requested series: in which lines of the job's code its samples mostly were."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hangwatch_agent.base.frames import Place, Sample
from hangwatch_agent.stacks.source import Stack
from hangwatch_proto import limits
from hangwatch_proto.frames.locations import STANDARD_LIBRARY, locate

Places = tuple[Place, ...]


class SampledStack(NamedTuple):
    """A stack that stands for all samples in the same line of the model or the script."""

    stack: Stack
    share: float
    is_wait: bool


def commonest(
    samples: Sequence[Sample],
    is_wait: Callable[[Places], bool],
    annotate: Callable[[Places], Stack],
) -> list[SampledStack]:
    """Return the stacks with the most time, one for each innermost line above torch.

    A model has thousands of distinct stacks, which differ mostly inside torch.
    """
    seconds: dict[Places, float] = defaultdict(float)
    for sample in samples:
        seconds[sample.stack] += sample.seconds
    alike: dict[tuple[Place | None, bool], list[Places]] = defaultdict(list)
    for stack in sorted(seconds, key=lambda each: -seconds[each]):
        alike[next(filter(_is_above_torch, stack), None), is_wait(stack)].append(stack)
    whole_s = sum(seconds.values()) or 1.0
    shares = {key: sum(map(seconds.__getitem__, each)) / whole_s for key, each in alike.items()}
    ranked = sorted(shares, key=lambda key: -shares[key])[: limits.SAMPLED_STACKS]
    return [SampledStack(annotate(alike[key][0]), shares[key], key[1]) for key in ranked]


def _is_above_torch(place: Place) -> bool:
    location = locate(place.file)
    return location.package not in ("torch", STANDARD_LIBRARY) and not place.file.startswith("<")
