"""Looks up the error of a death in the table of errors, with the circumstances that matter."""

import signal
from collections.abc import Iterator

from hangwatch_coordinator.catalog.errors import HANGUP, UNKNOWN_ERROR, find_error
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark
from hangwatch_coordinator.diagnosis.deaths import limits
from hangwatch_coordinator.diagnosis.deaths.first_failure import is_in_collective
from hangwatch_coordinator.model.errors import Circumstance, KnownError, Source
from hangwatch_coordinator.model.evidence import Job, OomVerdict
from hangwatch_coordinator.model.findings import Crash, Death, Hangup, UncaughtException
from hangwatch_coordinator.model.saved import SavedJob, UnplacedEnd

_SIGNAL_NAMES = {-number: number.name for number in signal.Signals}


def error_of(death: Death | UnplacedEnd, job: Job) -> KnownError:
    """Return the row for the exception, the signal or the scheduler's line that ended the job."""
    text, code = "", None
    if isinstance(death, UncaughtException):
        chain = filter(None, (death.failure, death.failure.cause))
        circumstances = tuple(_circumstances(death, job))
        rows = (find_error(Source.EXCEPTION, each.text, circumstances).error for each in chain)
        return next((row for row in rows if row.cause), UNKNOWN_ERROR)
    if isinstance(death, Hangup):
        return HANGUP
    if isinstance(death, Crash):
        code = death.exit.code
    elif isinstance(death, UnplacedEnd) and isinstance(job, SavedJob):
        if job.unplaced is None:
            return job.ending or UNKNOWN_ERROR
        text, code = job.unplaced.text, job.unplaced.code
    circumstances = tuple(_circumstances(death, job))
    if code is not None and code < 0:
        return find_error(Source.SIGNAL, _SIGNAL_NAMES.get(code, ""), circumstances).error
    return find_error(Source.EXCEPTION, text, circumstances).error


def _circumstances(death: Death | UnplacedEnd, job: Job) -> Iterator[Circumstance]:
    if job.attempt:
        yield Circumstance.RESTART
    if not isinstance(death, Crash):
        return
    if is_in_collective(death.exit):
        yield Circumstance.INSIDE_COLLECTIVE
        if has_mark(death.exit.stack, Mark.REDUCES_SHARDS):
            yield Circumstance.REDUCING_SHARDS
    if death.exit.oom is not OomVerdict.NO:
        yield Circumstance.MAY_BE_OOM_KILL
    if (memory := death.memory) and memory.shm_size_bytes:
        if memory.shm_used_bytes > limits.SHM_NEARLY_FULL_SHARE * memory.shm_size_bytes:
            yield Circumstance.SHM_NEARLY_FULL
        if death.is_worker and memory.shm_size_bytes <= limits.SMALL_SHM_BYTES:
            yield Circumstance.WORKER_WITH_SMALL_SHM
