"""Sums up a requested series: in which lines of the job's code its samples mostly were."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hangwatch_agent.base.frames import Place, Sample
from hangwatch_agent.stacks.source import Stack
from hangwatch_proto import limits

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
    """A model has thousands of distinct stacks, which differ mostly inside torch."""
    alike: dict[tuple[Place | None, bool], Counter[Places]] = defaultdict(Counter)
    for stack, count in Counter(sample.stack for sample in samples).items():
        caller = next(filter(_is_above_torch, stack), None)
        alike[caller, is_wait(stack)][stack] = count
    ranked = sorted(alike.items(), key=lambda item: -item[1].total())
    return [
        SampledStack(annotate(counts.most_common(1)[0][0]), counts.total() / len(samples), waits)
        for (_, waits), counts in ranked[: limits.SAMPLED_STACKS]
    ]


def _is_above_torch(place: Place) -> bool:
    is_standard = "/lib/python" in place.file and "-packages/" not in place.file
    return not (is_standard or "/torch/" in place.file or place.file.startswith("<"))
