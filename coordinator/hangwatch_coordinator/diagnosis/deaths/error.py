"""Looks up the error of a death in the table of errors, with the circumstances that matter."""

import re
import signal
from collections.abc import Iterator

from hangwatch_coordinator.catalog.errors import UNKNOWN_ERROR, error_of_chain, find_error
from hangwatch_coordinator.catalog.errors.gpus import LOST_GPU, XIDS
from hangwatch_coordinator.catalog.errors.resources import WORKER_BUS_ERROR
from hangwatch_coordinator.catalog.errors.schedulers import OUT_OF_MEMORY
from hangwatch_coordinator.catalog.errors.signals import HANGUP
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark
from hangwatch_coordinator.diagnosis.deaths import limits
from hangwatch_coordinator.diagnosis.deaths.first_failure import is_in_collective
from hangwatch_coordinator.diagnosis.ranks.gpu_faults import failing_xid, has_failed
from hangwatch_coordinator.model.errors import Circumstance, KnownError, Source
from hangwatch_coordinator.model.evidence import Job, Memory, OomVerdict
from hangwatch_coordinator.model.findings import Crash, Death, Finding, Hangup, UncaughtException
from hangwatch_coordinator.model.saved import SavedJob, UnplacedEnd
from hangwatch_coordinator.model.terms import Cause

_SIGNAL_NAMES = {-number: number.name for number in signal.Signals}
_SIZE = r"(\d+(?:\.\d+)?) (bytes|[KMG]iB)"
_GPU_TOTAL = re.compile(rf"{_SIZE} total capacity|total capaci?ty of {_SIZE}")
_GPU_OWN_OR_FREE = re.compile(rf"{_SIZE} (?:(?:is )?free|(?:is )?reserved|is allocated by PyTorch)")
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def error_of(death: Finding, job: Job) -> KnownError:
    """Return the row for the exception, the signal or the scheduler's line that ended the job.

    A finding that is no such end gets UNKNOWN_ERROR.
    """
    if death.cause is Cause.OOM_KILL:
        return OUT_OF_MEMORY
    if not isinstance(death, Death | UnplacedEnd):
        return UNKNOWN_ERROR
    text, code = "", None
    for gpu in (gpu for culprit in death.culprits for gpu in culprit.rank.gpus):
        if has_failed(gpu, death.since):
            xid = failing_xid(gpu, death.since)
            return XIDS[xid.code] if xid else LOST_GPU
    if isinstance(death, UncaughtException):
        last, earlier = death.failure, death.failure.cause or death.failure
        error = error_of_chain(_error_in_job(last.text, job), _error_in_job(earlier.text, job))
        is_measured = error is WORKER_BUS_ERROR and not job.is_snapshot
        return _bus_error_by_shm(death, job) if is_measured else error
    if isinstance(death, Hangup):
        return HANGUP
    if isinstance(death, Crash):
        code = death.exit.code
    elif isinstance(death, UnplacedEnd) and isinstance(job, SavedJob):
        if job.unplaced is None:
            return job.ending or UNKNOWN_ERROR
        text, code = job.unplaced.text, job.unplaced.code
    if code is not None and code < 0:
        circumstances = tuple(_circumstances_of(death)) if isinstance(death, Crash) else ()
        return find_error(Source.SIGNAL, _SIGNAL_NAMES.get(code, ""), circumstances).error
    return _error_in_job(text, job)


def _bus_error_by_shm(death: UncaughtException, job: Job) -> KnownError:
    """Return the row for a worker's bus error that only its rank told of, by /dev/shm's use."""
    names = {culprit.rank.node for culprit in death.culprits}
    memory = next((node.memory for node in job.nodes if node.name in names), None)
    return find_error(Source.SIGNAL, "SIGBUS", tuple(_state_of_shm(memory, is_worker=True))).error


def _error_in_job(text: str, job: Job) -> KnownError:
    facts = {Circumstance.RESTART: job.attempt, Circumstance.GPU_HELD_BY_OTHERS: _is_shared(text)}
    return find_error(Source.EXCEPTION, text, tuple(filter(facts.get, facts))).error


def _is_shared(text: str) -> bool:
    """Return whether torch's report of a full GPU leaves much of its memory to other processes."""
    total, parts = _GPU_TOTAL.search(text), _GPU_OWN_OR_FREE.findall(text)
    if total is None or len(parts) < 2:
        return False
    total_bytes = float(total[1] or total[3]) * _UNITS[total[2] or total[4]]
    known_bytes = sum(float(number) * _UNITS[unit] for number, unit in parts)
    return known_bytes < (1 - limits.OTHERS_GPU_SHARE) * total_bytes


def _circumstances_of(death: Crash) -> Iterator[Circumstance]:
    if is_in_collective(death.exit):
        yield Circumstance.INSIDE_COLLECTIVE
        if has_mark(death.exit.stack, Mark.REDUCES_SHARDS):
            yield Circumstance.REDUCING_SHARDS
    if death.exit.oom is not OomVerdict.NO:
        yield Circumstance.MAY_BE_OOM_KILL
    yield from _state_of_shm(death.memory, is_worker=death.is_worker)


def _state_of_shm(memory: Memory | None, *, is_worker: bool) -> Iterator[Circumstance]:
    if memory and memory.shm_size_bytes:
        if memory.shm_used_bytes > limits.SHM_NEARLY_FULL_SHARE * memory.shm_size_bytes:
            yield Circumstance.SHM_NEARLY_FULL
        if is_worker and memory.shm_size_bytes <= limits.SMALL_SHM_BYTES:
            yield Circumstance.WORKER_WITH_SMALL_SHM
