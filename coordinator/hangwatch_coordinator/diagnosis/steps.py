"""Finds the step counter among the integer locals."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from hangwatch_coordinator.evidence import NEVER, Counter, Process, Rank

StepKey = tuple[str, str]
"""The function and the name."""

_STEP_NAMES = [
    r"global_step|iter_num|iteration|total_batch_idx",
    r"(?:\w+_)?steps?(?:_\w+)?|(?:\w+_)?iter|it",
    r"batch_(?:i|idx|index|id|num|no)",
]
_INDEX_NAMES = r"(?:\w+_)?(?:idx|index)|i|epoch"
_RETRY_NAMES = re.compile(
    r"^_$|retr|attempt|tries|^try|poll|wait|elapsed|timeout|sleep|backoff|delay|second|tick|fail|spin"
)
_SURVEYED_RANKS = 64
_LAG_S = 10.0


@lru_cache(maxsize=4096)
def _merit(name: str) -> int:
    """Negative for a retry count, 0 for a name that says nothing."""
    if _RETRY_NAMES.search(name.lower()):
        return -1
    patterns = [*_STEP_NAMES, _INDEX_NAMES]
    return next((len(patterns) - n for n, p in enumerate(patterns) if re.fullmatch(p, name)), 0)


def is_named_step(name: str) -> bool:
    return _merit(name) > 1


def choose_step(ranks: Sequence[Rank]) -> StepKey | None:
    """A step counter advances on all ranks together; one rank's own count does not."""
    surveyed = ranks if len(ranks) <= _SURVEYED_RANKS else ranks[:: len(ranks) // _SURVEYED_RANKS]
    counted = [rank.process.counters for rank in surveyed if rank.process.counters]
    found: dict[StepKey, list[Counter]] = defaultdict(list)
    for counters in counted:
        for counter in counters:
            if _merit(counter.name) >= 0:
                found[counter.function, counter.name].append(counter)
    last_trained_at = max((trained_at(rank) for rank in surveyed), default=NEVER)
    best: tuple[tuple[int, ...], StepKey] | None = None
    for key, seen in found.items():
        rose, merit = sum(counter.rose for counter in seen), _merit(key[1])
        # Ranks that all poll in a `while` loop also count together, but they do not train.
        latest = max(counter.changed_at for counter in seen)
        together = rose == len(seen) == len(counted) and last_trained_at > latest - _LAG_S
        if len(seen) * 2 >= len(counted) and (
            together or merit > 1 or all(c.loop_variable for c in seen)
        ):
            score = (rose * 2 > len(seen), merit, len(seen), max(counter.value for counter in seen))
            best = max(best or (score, key), (score, key))
    return best[1] if best else None


def trained_at(rank: Rank) -> float:
    return max([rank.collective_at, *(gpu.active_at for gpu in rank.gpus)])


def step_of(rank: Rank, key: StepKey | None) -> Counter | None:
    if key is not None:
        function, name = key
        for counter in rank.process.counters:
            if counter.name == name and counter.function == function:
                return counter
    return None


def advanced_at(process: Process, step: Counter | None = None) -> float:
    """When it last got further through a loop. A `while` loop that counts its tries does not."""
    latest = step.changed_at if step else NEVER
    for counter in process.counters:
        if counter.changed_at > latest:
            merit = _merit(counter.name)
            if (
                merit > 1
                or (merit >= 0 and counter.loop_variable)
                or counter.name in ("index", "idx")
            ):
                latest = counter.changed_at
    return latest
