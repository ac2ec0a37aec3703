"""The table of errors: what an exception, a fatal signal or a line of a log means.

It serves live jobs and logs alike, and has one module for each subject. The first row that fits
counts, so a special case stands before the general one. Where a log tells of several ends of one
job, the earliest row counts too.
"""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple

from hangwatch_coordinator.catalog.errors import (
    bugs,
    connections,
    downloads,
    gpus,
    installation,
    peers,
    resources,
    schedulers,
    signals,
)
from hangwatch_coordinator.model.errors import Circumstance, ErrorKind, KnownError, Source
from hangwatch_coordinator.model.terms import FaultOf, Retry

ERRORS = (
    *peers.WAITS,
    *installation.MISSING_NAMES,
    *gpus.ROWS,
    *resources.ROWS,
    *connections.ROWS,
    *peers.LOSSES,
    *downloads.ROWS,
    *installation.ROWS,
    *bugs.ROWS,
    *signals.ROWS,
    *schedulers.ROWS,
)
DOUBTS = {
    gpus.DEVICE_ASSERT: gpus.ASSERT_ON_VALUES,
    resources.WORKER_BUS_ERROR: resources.LATE_BUS_ERROR,
}
"""For a row that answers `no`, the one that takes its place if other lines of a log show it."""
UNKNOWN_ERROR = KnownError(Source.EXCEPTION, "")
"""Stands for any error that no row fits."""
ERROR_LINE_TRIGGERS, ENDING_TRIGGERS = (
    tuple(dict.fromkeys(text for row in ERRORS if row.source is source for text in row.triggers))
    for source in (Source.EXCEPTION, Source.LOG_LINE)
)
"""A line of a log that is no exception can fit a row only if it holds one of these texts."""


class FoundError(NamedTuple):
    """The row that fits a text, and the named groups of its pattern that took part."""

    error: KnownError
    details: Mapping[str, str]


@lru_cache(maxsize=1 << 10)  # Thousands of ranks may have the same error.
def find_error(
    source: Source, text: str, circumstances: tuple[Circumstance, ...] = ()
) -> FoundError:
    """Return the first row that fits the text, or UNKNOWN_ERROR."""
    for error, pattern in _compiled(source):
        if (found := pattern.search(text)) and error.only_if in (None, *circumstances):
            return FoundError(error, {k: v for k, v in found.groupdict().items() if v})
    return FoundError(UNKNOWN_ERROR, {})


def error_in(text: str) -> KnownError:
    """Return the row for an exception or an error line, by its text alone."""
    return find_error(Source.EXCEPTION, text).error


@cache
def _compiled(source: Source) -> list[tuple[KnownError, re.Pattern[str]]]:
    return [(row, re.compile(row.pattern, re.DOTALL)) for row in ERRORS if row.source is source]


def precedence(error: KnownError) -> tuple[bool, bool]:
    """Return a sort key that puts a broken machine first, and an unexplained error last."""
    return error.fault_of is not FaultOf.MACHINE, error.fault_of is FaultOf.UNKNOWN


def is_same_fault(one: KnownError, other: KnownError) -> bool:
    """Return whether two rows tell of one fault, as a full disk and an unfinished write do."""
    return one.fault_of is other.fault_of is FaultOf.SETUP and one.advice == other.advice != ""


def error_of_chain(last: KnownError, earlier: KnownError) -> KnownError:
    """Return the row that explains an exception, given its own and that of what led to it.

    A handler often wraps a fault from outside in a plain error, or has a bug of its own. But a
    plain error that was being handled, as a KeyError in a cache, need not be a bug at all.
    """
    if last.retry is Retry.UNKNOWN and is_same_fault(last, earlier):
        return earlier
    rows = [row for row in (last, earlier) if row is not UNKNOWN_ERROR]
    outside = [row for row in rows if row.fault_of is not FaultOf.CODE]
    return min(
        outside or [row for row in rows if row.cause] or [last],
        key=lambda row: (precedence(row), row is downloads.NO_CONNECTION),
    )


def kind_of_exception(text: str) -> ErrorKind:
    """Return what an exception's text says about the rank that raised it."""
    return error_in(text).kind
