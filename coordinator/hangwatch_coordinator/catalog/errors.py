"""The table of errors: what an exception, a fatal signal or a line of a log means.

It serves live jobs and logs alike. The first row that fits counts, so a special case stands before
the general one. Where a log tells of several ends of one job, the earliest row counts too.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from hangwatch_coordinator.catalog.libraries.torch import UNEQUAL_GRADIENTS
from hangwatch_coordinator.model.errors import Circumstance, ErrorKind, KnownError, Source

_FROM_TORCH = r"^(?=RuntimeError|torch\.distributed\.|Dist[A-Z]|\[|NCCL).*?"
"""A download can be reset by its peer or time out too, and that is the rank's own failure."""
_LOST_CONNECTION = (
    r"Connection (?:closed|reset) by (?:remote )?peer|Broken pipe|ncclRemoteError"
    r"|remote process exited|DistNetworkError|Failed to recv"
)
_TIMED_OUT = (
    r"Timed out waiting \d+ms for|Watchdog caught collective|to pass monitoredBarrier"
    r"|Application timeout caused pair closure|clients joined|wait timeout after|Socket Timeout"
    r"|timed out in blocking wait|Timed out initializing process group|Timeout waiting for key"
    r"|client socket has timed out|NCCL operation timed out|Work timed out during finalize"
)
_WORKER = r"DataLoader worker \(pid(?:\(s\))? (?P<worker>\d{1,10})[\d, ]*\) "
_CANCELLED = r"\*\*\* .* CANCELLED AT "
_READ_LOG = "Read the last lines of that rank's log."
_ENLARGE_SHM = (
    "Enlarge it (`--shm-size` in Docker, a `medium: Memory` emptyDir in Kubernetes), or use fewer "
    "workers."
)
_FREE_SPACE = (
    "Check the free space and the quota where that line writes, on that rank's node. Do not use "
    "the file or checkpoint that was being written."
)
_FIND_KILLER = (
    "Look in the scheduler's log and `journalctl` for that moment. A smaller batch will not help."
)

_EXCEPTIONS = (
    KnownError(
        Source.EXCEPTION,
        r"connectFullMesh failed|socket(?:Start|Poll)Connect.*Connection refused",
        only_if=Circumstance.RESTART,
        cause="This is a restart, and torchrun keeps its store from one attempt to the next. A "
        "rank read the address of a dead peer from it. The script is not at fault.",
        advice="Start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, and with `--standalone` "
        "or `--rdzv-backend c10d` in place of `--master-port`.",
    ),
    KnownError(Source.EXCEPTION, r"^KeyboardInterrupt", ErrorKind.INTERRUPTED),
    # These two name the `awaited` ranks. They and the `waiter` are numbered within their group.
    KnownError(
        Source.EXCEPTION,
        _FROM_TORCH + r"\[Rank (?P<waiter>0)\]: Ranks? (?P<awaited>\d{1,5}(?:, \d{1,5})*) "
        r"failed to pass monitoredBarrier",
        ErrorKind.TIMED_OUT,
    ),
    KnownError(
        Source.EXCEPTION,
        _FROM_TORCH + r"\[(?P<waiter>\d{1,7})\] is setting up NCCL communicator and retr\w+ "
        rf"ncclUniqueId from \[(?P<awaited>0)\].*(?:{_TIMED_OUT})",
        ErrorKind.TIMED_OUT,
    ),
    KnownError(Source.EXCEPTION, f"{_FROM_TORCH}(?:{_TIMED_OUT})", ErrorKind.TIMED_OUT),
    # torch raises this with TORCH_DISTRIBUTED_DEBUG=DETAIL, in place of a deadlock.
    KnownError(Source.EXCEPTION, r"Detected mismatch between collectives", ErrorKind.CALLS_DIFFER),
    # torch's distributed checkpoint raises this on all ranks, and names those that had the error.
    KnownError(
        Source.EXCEPTION,
        r"CheckpointException ranks:dict_keys\(\[(?P<raised_by>\d{1,7}(?:, \d{1,7})*)",
    ),
    # It is a DistNetworkError, but no peer has a part in it.
    KnownError(Source.EXCEPTION, r"server socket has failed to listen"),
    KnownError(
        Source.EXCEPTION,
        _FROM_TORCH + rf"(?:{_LOST_CONNECTION}|communicator was aborted|ncclCommAbort"
        r"|Connection was likely closed|Rendezvous(?:Connection|Closed)Error"
        r"|successfully reached monitoredBarrier)",
        ErrorKind.LOST_PEER,
    ),
    KnownError(
        Source.EXCEPTION,
        _WORKER + r"is killed by signal: (?P<signal>Terminated|Interrupt)",
        ErrorKind.TOLD_TO_STOP,
    ),
    KnownError(
        Source.EXCEPTION,
        _WORKER + r"(?:is killed by signal: (?P<signal>[A-Z][a-z ]+)|exited unexpectedly)",
    ),
    KnownError(
        Source.EXCEPTION,
        r"KeyboardInterrupt|SIGTERMException|SignalException|SystemExit",
        ErrorKind.TOLD_TO_STOP,
    ),
    KnownError(
        Source.EXCEPTION,
        r"(?:shared memory|</torch_|/dev/shm).*No space left on device",
        cause="/dev/shm is full: DataLoader workers pass their batches through it.",
        advice=_ENLARGE_SHM,
    ),
    KnownError(
        Source.EXCEPTION,
        r"No space left on device|Disk quota exceeded",
        cause="A disk is full, or its quota is used up.",
        advice=_FREE_SPACE,
    ),
    KnownError(
        Source.EXCEPTION,
        r"PytorchStreamWriter failed writing|inline_container\S* \. unexpected pos",
        cause="torch could not write a file to its end, which usually means that a disk is full.",
        advice=_FREE_SPACE,
    ),
    KnownError(Source.EXCEPTION, _LOST_CONNECTION, ErrorKind.OTHER_LOST_CONNECTION),
    KnownError(Source.EXCEPTION, r"(?i)time.?out|timed out", ErrorKind.OTHER_TIMEOUT),
)

HANGUP = KnownError(
    Source.SIGNAL,
    "SIGHUP",
    cause="That signal is sent when a terminal or an SSH session closes. torchrun acts on it even "
    "under `nohup`.",
    advice="Start the job inside tmux or screen, with `setsid`, or through a scheduler.",
)

_SIGNALS = (
    HANGUP,
    KnownError(
        Source.SIGNAL,
        "SIGKILL",
        only_if=Circumstance.MAY_BE_OOM_KILL,
        cause="Either the OOM killer or another process sent it.",
        advice=_FIND_KILLER,
    ),
    KnownError(
        Source.SIGNAL,
        "SIGKILL",
        cause="A person, a scheduler, or a daemon such as systemd-oomd or earlyoom sent it.",
        advice=_FIND_KILLER,
    ),
    KnownError(
        Source.SIGNAL,
        "SIGTERM",
        cause="Something asked this one rank to stop, and not its launcher.",
        advice="Look in the scheduler's log and `journalctl` for that moment.",
    ),
    KnownError(
        Source.SIGNAL,
        "SIGSEGV",
        cause="Native code crashed.",
        advice="Run it under `hangwatch run`, or with PYTHONFAULTHANDLER=1, to get the exact line.",
    ),
    KnownError(
        Source.SIGNAL,
        "SIGBUS",
        only_if=Circumstance.SHM_NEARLY_FULL,
        cause="/dev/shm is full: DataLoader workers pass their batches through it.",
        advice=_ENLARGE_SHM,
    ),
    KnownError(
        Source.SIGNAL,
        "SIGBUS",
        only_if=Circumstance.WORKER_WITH_SMALL_SHM,
        cause="/dev/shm is so small that a batch can fill it between two readings. Otherwise, a "
        "file that the worker had mapped was cut short.",
        advice=_ENLARGE_SHM,
    ),
    KnownError(
        Source.SIGNAL,
        "SIGBUS",
        cause="A file that it had mapped into memory was cut short or replaced, or its file system "
        "is full.",
        advice="Find what it maps (a dataset's cache, `mmap`, `np.memmap`), and who else writes to "
        "that.",
    ),
    KnownError(
        Source.SIGNAL,
        "SIGABRT",
        only_if=Circumstance.REDUCING_SHARDS,
        cause=f"gloo aborts when the ranks' calls differ in size. {UNEQUAL_GRADIENTS.likely}",
        advice=UNEQUAL_GRADIENTS.next,
    ),
    KnownError(
        Source.SIGNAL,
        "SIGABRT",
        only_if=Circumstance.INSIDE_COLLECTIVE,
        cause="It aborted inside a collective. gloo does that when the ranks pass tensors of "
        "different sizes, and the rank that aborts need not be the one that is wrong.",
        advice="Make every rank pass that call the same shape and dtype. Pad what depends on the "
        "data.",
    ),
    KnownError(
        Source.SIGNAL,
        "SIGABRT",
        cause="Native code aborted: a C++ exception, a failed assertion, or NCCL's watchdog.",
        advice=_READ_LOG,
    ),
    KnownError(Source.SIGNAL, "", advice=_READ_LOG),
)

# These two are also concluded from other lines than their own, such as a launcher's traceback.
OUT_OF_MEMORY = KnownError(
    Source.LOG_LINE,
    r"Detected \d+ oom.kill event|exceeded memory limit \(\d+ > \d+\), being"
    r"|[Rr]eason\W+OOMKilled|OOMKilled\W+true",
    ErrorKind.OUT_OF_MEMORY,
    cause="A process of the job was killed for lack of host memory.",
    advice="Ask for more memory, or run the job under `hangwatch run`, which shows who takes it "
    "and how.",
    triggers=("kill event", "exceeded memory limit", "OOMKilled"),
)
SIGNALLED = KnownError(
    Source.LOG_LINE,
    r"Received \S+ death signal",
    ErrorKind.TOLD_TO_STOP,
    cause="The job was told to stop by a signal.",
    triggers=(" death signal",),
)


def _slurm(reason: str, kind: ErrorKind, cause: str, advice: str = "") -> KnownError:
    pattern = f"{_CANCELLED}.*{reason}"
    return KnownError(Source.LOG_LINE, pattern, kind, cause, advice, triggers=(" CANCELLED AT ",))


_LOG_LINES = (
    OUT_OF_MEMORY,
    _slurm(
        "NODE FAILURE",
        ErrorKind.NODE_FAILURE,
        "Slurm ended the job because a node failed.",
        "`sinfo -R` shows which node, and why.",
    ),
    _slurm("TIME LIMIT", ErrorKind.SCHEDULED_END, "Slurm ended the job at its time limit."),
    _slurm("PREEMPTION", ErrorKind.SCHEDULED_END, "Slurm preempted the job."),
    _slurm("JOB REQUEUE", ErrorKind.SCHEDULED_END, "Slurm ended the job to requeue it."),
    _slurm("", ErrorKind.TOLD_TO_STOP, "The job was cancelled through Slurm."),
    SIGNALLED,
)

ERRORS = (*_EXCEPTIONS, *_SIGNALS, *_LOG_LINES)
UNKNOWN_ERROR = KnownError(Source.EXCEPTION, "")
"""Stands for any error that no row fits."""
LOG_TRIGGERS = tuple(dict.fromkeys(text for error in ERRORS for text in error.triggers))
"""A line of a log can fit a row only if it holds one of these texts."""


class FoundError(NamedTuple):
    """The row that fits a text, and the named groups of its pattern that took part."""

    error: KnownError
    details: Mapping[str, str]


@lru_cache(maxsize=1 << 10)  # Thousands of ranks may have the same error.
def find_error(
    source: Source, text: str, circumstances: tuple[Circumstance, ...] = ()
) -> FoundError:
    """Return the first row that fits the text, or UNKNOWN_ERROR."""
    for error in ERRORS:
        may_fit = error.source is source and error.only_if in (None, *circumstances)
        if may_fit and (found := re.search(error.pattern, text, re.DOTALL)):
            return FoundError(error, {k: v for k, v in found.groupdict().items() if v})
    return FoundError(UNKNOWN_ERROR, {})


def kind_of_exception(text: str) -> ErrorKind:
    """Return what an exception's text says about the rank that raised it."""
    return find_error(Source.EXCEPTION, text).error.kind
