"""The rows for the signals that end a process."""

from functools import partial

from hangwatch_coordinator.catalog.errors.resources import ENLARGE_SHM, SHM_IS_FULL
from hangwatch_coordinator.catalog.errors.rows import (
    BAD_SETUP,
    BUG_THAT_MAY_PASS,
    PREEMPTED,
    SETUP_THAT_MAY_PASS,
    UNKNOWN,
    row,
)
from hangwatch_coordinator.catalog.libraries.torch import UNEQUAL_GRADIENTS
from hangwatch_coordinator.model.errors import Circumstance, Source

_signal = partial(row, source=Source.SIGNAL)
_READ_LOG = "Read the last lines of that rank's log."
_FIND_SENDER = "Look in the scheduler's log and `journalctl` for that moment."
_FIND_KILLER = f"{_FIND_SENDER} A smaller batch will not help."

HANGUP = _signal(
    "SIGHUP",
    PREEMPTED,
    "That signal is sent when a terminal or an SSH session closes. torchrun acts on it even under "
    "`nohup`.",
    "Start the job inside tmux or screen, with `setsid`, or through a scheduler.",
)

ROWS = (
    HANGUP,
    _signal(
        "SIGKILL",
        UNKNOWN,
        "Either the OOM killer or another process sent it.",
        _FIND_KILLER,
        only_if=Circumstance.MAY_BE_OOM_KILL,
    ),
    _signal(
        "SIGKILL",
        UNKNOWN,
        "A person, a scheduler, or a daemon such as systemd-oomd or earlyoom sent it.",
        _FIND_KILLER,
    ),
    _signal(
        "SIGTERM",
        UNKNOWN,
        "Something asked this one rank to stop, and not its launcher.",
        _FIND_SENDER,
    ),
    _signal(
        "SIGSEGV",
        UNKNOWN,
        "Native code crashed.",
        "Run it with PYTHONFAULTHANDLER=1, which prints the exact line to the rank's log.",
    ),
    _signal("SIGBUS", BAD_SETUP, SHM_IS_FULL, ENLARGE_SHM, only_if=Circumstance.SHM_NEARLY_FULL),
    _signal(
        "SIGBUS",
        SETUP_THAT_MAY_PASS,
        "/dev/shm is so small that a batch can fill it between two readings. Otherwise, a file "
        "that the worker had mapped was cut short.",
        ENLARGE_SHM,
        only_if=Circumstance.WORKER_WITH_SMALL_SHM,
    ),
    _signal(
        "SIGBUS",
        UNKNOWN,
        "A file that it had mapped into memory was cut short or replaced, or its file system is "
        "full.",
        "Find what it maps (a dataset's cache, `mmap`, `np.memmap`), and who else writes to that.",
    ),
    _signal(
        "SIGABRT",
        BUG_THAT_MAY_PASS,
        f"gloo aborts when the ranks' calls differ in size. {UNEQUAL_GRADIENTS.likely}",
        UNEQUAL_GRADIENTS.next,
        only_if=Circumstance.REDUCING_SHARDS,
    ),
    _signal(
        "SIGABRT",
        BUG_THAT_MAY_PASS,
        "It aborted inside a collective. gloo does that when the ranks pass tensors of different "
        "sizes, and the rank that aborts need not be the one that is wrong.",
        "Make every rank pass that call the same shape and dtype. Pad what depends on the data.",
        only_if=Circumstance.INSIDE_COLLECTIVE,
    ),
    _signal(
        "SIGABRT",
        UNKNOWN,
        "Native code aborted: a C++ exception, a failed assertion, or NCCL's watchdog.",
        _READ_LOG,
    ),
    _signal(
        "SIGILL",
        SETUP_THAT_MAY_PASS,
        "A native library uses an instruction that this node's processor lacks.",
        "Build that library on this kind of node, or run on the kind it was built for.",
    ),
    _signal("", advice=_READ_LOG),
)
