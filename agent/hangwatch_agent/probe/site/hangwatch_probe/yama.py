"""Lets the watcher of `hangwatch run` read this process where Yama allows that only to ancestors.

Nobody else is admitted. A process that connects could be any program of the same user, and Yama
is there to keep exactly those out.
"""

from __future__ import annotations

import os

from .support import quietly, stat_fields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PR_SET_PTRACER = 0x59616D61


class Admission:
    """Tells Yama to let in the process that launched the job, and its descendants."""

    def __init__(self) -> None:
        self._prctl: Any = None
        pid, _, start = os.environ.get("HANGWATCH_PROBE", "").partition(":")
        self._watcher, self._watcher_start = pid, start.encode("ascii", "replace")

    def start(self) -> None:
        if not (self._watcher and os.path.exists("/proc/sys/kernel/yama")):
            return
        import ctypes

        self._prctl = ctypes.CDLL(None).prctl
        self._prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
        self.renew()

    def renew(self) -> None:
        """Admit the watcher again, since a fork does not inherit the admission."""
        stat = self._prctl and quietly(stat_fields, int(self._watcher))
        # The start time shows that the pid is still the watcher's, and in our PID namespace.
        if stat and stat[19] == self._watcher_start and stat[0] != b"Z":
            self._prctl(_PR_SET_PTRACER, int(self._watcher), 0, 0, 0)
