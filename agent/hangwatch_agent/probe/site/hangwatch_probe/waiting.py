"""Puts the probe's thread to sleep until a descriptor is ready, without making an object.

`select.poll` makes a list as it wakes, before a garbage collection can be held off. So while an
agent is connected, the thread calls the C library's `poll`, which returns a number.
"""

from __future__ import annotations

import sys

# Bound now, before anything like eventlet replaces them.
from _thread import allocate_lock
from select import POLLIN, poll

from . import collector
from .groups import c10d
from .support import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LOOKING_S = 0.1
"""The longest sleep of a process that has no process group yet, or no `ctypes`."""
_LONGEST_S = 0.5
"""Only the listener's shutdown can end a wait early, and the job may have closed the listener."""


class Waiter:
    """Waits on the descriptors that it was last given."""

    def __init__(self) -> None:
        self._until_stopped = allocate_lock()
        """It is held until `stop`, so that waiting for it is a sleep that `stop` ends."""
        self._until_stopped.acquire()
        self._poll_in_c: Any = None
        self.watch([])

    def watch(self, numbers: list[int]) -> None:
        self._poll, self._count = poll(), len(numbers)
        entries = []
        for number in numbers:
            self._poll.register(number, POLLIN)
            entries += [
                number.to_bytes(4, sys.byteorder),
                POLLIN.to_bytes(2, sys.byteorder),
                b"\0\0",
            ]
        self._entries = b"".join(entries)
        """An array of `struct pollfd`. The kernel writes into it, so nothing else may share it."""

    def stop(self) -> None:
        self._until_stopped.release()

    def sleep(self, seconds: float) -> None:
        collector.resume_during(self._until_stopped.acquire, True, seconds)

    def wait_for_ever(self) -> list[int]:
        """Return the descriptors that are ready. This makes objects, but only as an agent comes."""
        collector.resume_during(self._poll.poll)
        return self._ready()

    def wait(self, seconds: float) -> list[int]:
        """Return the descriptors that are ready, after this long at the most."""
        if self._poll_in_c is None and c10d():  # By then the job has loaded its libraries.
            self._poll_in_c = quietly(lambda: sys.modules["ctypes"].CDLL(None).poll) or False
        if not self._poll_in_c:
            self.sleep(min(seconds, _LOOKING_S))
            return self._ready()
        arguments = self._entries, self._count, int(1000 * min(seconds, _LONGEST_S) + 0.999)
        return self._ready() if collector.resume_during(self._poll_in_c, *arguments) else []

    def _ready(self) -> list[int]:
        return [number for number, _ in self._poll.poll(0)]
