"""Starts the job of `hangwatch run` as a shell would have started it."""

import errno
import os
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hangwatch_agent.linux import procfs

NOT_FOUND, NOT_EXECUTABLE = 127, 126
"""A shell's exit codes for a command that it cannot run."""

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
"""Python ignores these as it starts, and keeps no note of how it found them."""
_PASS_SIGNALS_ON = {
    "sh", "bash", "dash", "ash", "ksh", "ksh93", "mksh", "zsh", "tcsh", "busybox",
    "flock", "time", "timeout", "xargs",
}  # fmt: skip
"""Programs that hand these two to a child as they have them. Most others that ignore them, such as
Python and sshd, do so for their own sake and reset them for a child.
"""


@dataclass(frozen=True)
class SignalSettings:
    """The ignored and blocked signals that a job would inherit without `hangwatch run`."""

    ignored: frozenset[int]
    blocked: frozenset[int]

    @classmethod
    def inherited(cls) -> "SignalSettings":
        """Read the settings that this process was started with, before any is changed."""
        ignored = set(_ignored_before_python())
        if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
            ignored.add(signal.SIGCHLD)
        return cls(frozenset(ignored), frozenset(signal.pthread_sigmask(signal.SIG_BLOCK, [])))

    def restore(self) -> None:
        for number in self.ignored:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


def launch(
    command: Sequence[str], environment: Mapping[str, str], signals: SignalSettings
) -> subprocess.Popen[Any]:
    """Start a job. Raises OSError, for which `exit_code_for` has the shell's code."""
    if not command[0]:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    # A launcher such as srun passes descriptors on to its tasks, so none is closed.
    start = partial(subprocess.Popen, env=environment, close_fds=False, preexec_fn=signals.restore)
    try:
        return start(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        return start(["/bin/sh", "-c", 'exec "$@"', "sh", *command])  # A script with no #! line.


def exit_code_for(error: OSError) -> int:
    return NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE


def _ignored_before_python() -> Iterable[int]:
    """Return which of the signals that Python always ignores our parent had us ignore."""
    parent = os.getppid()
    try:
        if os.path.basename(os.readlink(f"/proc/{parent}/exe")) not in _PASS_SIGNALS_ON:
            return []
        status = dict(
            line.partition(":")[::2] for line in procfs.read_lines(f"/proc/{parent}/status")
        )
    except OSError:
        return []
    return [number for number in _IGNORED_BY_PYTHON if int(status["SigIgn"], 16) >> number - 1 & 1]
