"""Keeps Python's garbage collector from running on the probe's thread.

A collection starts on whichever thread makes one object too many, and it runs the job's
finalizers there. So the collector's thresholds are out of reach whenever the probe's thread is
awake. Switching the collector off would do too, but many libraries note whether it is on and
later restore what they saw.
"""

from __future__ import annotations

import gc
from _operator import itemgetter
from gc import get_threshold, set_threshold
from itertools import chain, repeat, starmap

from .support import named_like

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_OUT_OF_REACH = ((1 << 31) - 2,) * 3
_jobs_thresholds: list[tuple[int, ...]] = [get_threshold()]
"""It has one item. So an iterator can give the thresholds of the moment at which it is read."""
_RESUMES = starmap(set_threshold, map(itemgetter(0), repeat(_jobs_thresholds)))
_POSTPONES = starmap(set_threshold, repeat(_OUT_OF_REACH))
"""Both are endless, and each of their items is one call."""


def keep_thresholds_for_job() -> None:
    """Have the job read and set its own thresholds, also while the probe's thread is awake."""

    def get_for_job() -> tuple[int, ...]:
        present = get_threshold()
        return _jobs_thresholds[0] if present[0] == _OUT_OF_REACH[0] else present

    def set_for_job(*values: int) -> None:
        """Check and keep the values. They come into force now, or when the thread next waits.

        No bytecode runs between the calls, so the thread neither wakes nor falls asleep there.
        """
        wanted = values + _jobs_thresholds[0][len(values) :]
        first = map(itemgetter(0), starmap(get_threshold, [()]))
        in_force = map({_OUT_OF_REACH[0]: _OUT_OF_REACH}.get, first, [wanted])
        checked = map(itemgetter(0), zip(in_force, starmap(set_threshold, [values])))
        list(
            chain(starmap(set_threshold, checked), map(_jobs_thresholds.__setitem__, [0], [wanted]))
        )

    _jobs_thresholds[0] = get_threshold()
    gc.get_threshold = named_like(get_threshold, get_for_job)
    gc.set_threshold = named_like(set_threshold, set_for_job)


def is_postponed() -> bool:
    return get_threshold()[0] == _OUT_OF_REACH[0]


def postpone() -> None:
    set_threshold(*_OUT_OF_REACH)


def resume() -> None:
    set_threshold(*_jobs_thresholds[0])


def resume_during(wait: Callable[..., Any], *arguments: Any) -> Any:
    """Call `wait`, a function in C, with the job's thresholds in force until it returns.

    All that the three calls need is made beforehand, and no bytecode runs between them.
    """
    return next(zip(_RESUMES, starmap(wait, [arguments]), _POSTPONES))[1]
