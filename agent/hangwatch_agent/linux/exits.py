"""Catches the exit status of processes that are not our children.

A launcher reaps a dead rank within 0.1 s. Until then the status stands in /proc; afterwards only
Linux 6.15 and newer still tell it, through a pidfd that was opened beforehand.
"""

import fcntl
import os
import queue
import select
import struct
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from hangwatch_agent.linux import procfs

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8


class ProcessExit(NamedTuple):
    """How and when a process ended."""

    pid: int
    at: float
    code: int | None
    """Negative for a signal, None if the kernel did not tell."""
    alone: bool = True
    last_sibling: procfs.Stat | None = None
    """The only one that was not dying too, as it was at that moment."""


class _Watched(NamedTuple):
    """A process that has a pidfd."""

    pid: int
    start_ticks: int
    siblings: Callable[[], Collection[int]]
    on_signal: Callable[[], None] | None


class ExitMonitor:
    """Waits on pidfds, on a thread of its own, and queues each exit as it happens."""

    def __init__(self, on_ending: Callable[[], None]) -> None:
        self.endings: queue.SimpleQueue[ProcessExit] = queue.SimpleQueue()
        self._on_ending = on_ending
        self._watched: dict[int, _Watched] = {}
        self._poll = select.epoll()
        threading.Thread(target=self._run, name="exits", daemon=True).start()

    def watch(
        self,
        pid: int,
        start_ticks: int,
        siblings: Callable[[], Collection[int]],
        on_signal: Callable[[], None] | None = None,
    ) -> bool:
        """Watch for a process's exit, and tell whether a pidfd does so.

        False where there are no pidfds (before Linux 5.3): the caller must then `poll`.

        `on_signal` is called on the monitor's thread the moment that a signal kills the process.
        """
        try:
            descriptor = os.pidfd_open(pid)
        except (OSError, AttributeError):
            return False
        self._watched[descriptor] = _Watched(pid, start_ticks, siblings, on_signal)
        self._poll.register(descriptor, select.EPOLLIN)
        return True

    def poll(self, pid: int, start_ticks: int, siblings: Callable[[], Collection[int]]) -> bool:
        """Queue the exit of a process that has no pidfd, and tell whether it has exited."""
        try:
            stat = procfs.stat(pid)
        except (FileNotFoundError, ProcessLookupError):
            code = None
        else:
            if stat.start_ticks == start_ticks and stat.state not in "ZX":
                return False
            code = _decode(stat.wait_status) if stat.start_ticks == start_ticks else None
        self.endings.put(_describe(pid, time.monotonic(), code, siblings()))
        return True

    def _run(self) -> None:
        while True:
            ready = self._poll.poll()
            at = time.monotonic()
            # All statuses first: they are about to vanish.
            codes = [(fd, self._code(fd)) for fd, _ in ready]
            for descriptor, code in codes:
                pid, _, siblings, on_signal = self._watched.pop(descriptor)
                if on_signal and code is not None and code < 0:
                    on_signal()
                self._poll.unregister(descriptor)
                os.close(descriptor)
                self.endings.put(_describe(pid, at, code, siblings()))
            self._on_ending()

    def _code(self, descriptor: int) -> int | None:
        pid, start_ticks, *_ = self._watched[descriptor]
        code = _zombie_code(pid, start_ticks)
        return _reaped_code(descriptor) if code is None else code


def _zombie_code(pid: int, start_ticks: int) -> int | None:
    stat = procfs.stat_or_none(pid)
    if stat and stat.state in "ZX" and stat.start_ticks == start_ticks:
        return _decode(stat.wait_status)
    return None


def _reaped_code(descriptor: int) -> int | None:
    info = bytearray(struct.pack("=Q56x", _PIDFD_INFO_EXIT))
    try:
        fcntl.ioctl(descriptor, _PIDFD_GET_INFO, info)
    except OSError:  # Before Linux 6.13.
        return None
    mask, status = struct.unpack("=Q52xi", info)
    return _decode(status) if mask & _PIDFD_INFO_EXIT else None


def _describe(pid: int, at: float, code: int | None, siblings: Collection[int]) -> ProcessExit:
    """Describe an exit, and whether the other ranks were ending at that moment too.

    A cancel signals all ranks before any has finished dying; a launcher's reaction comes after.
    """
    others = (procfs.stat_or_none(sibling) for sibling in siblings if sibling != pid)
    alive = [stat for stat in others if stat and not stat.is_dying]
    return ProcessExit(pid, at, code, bool(alive), alive[0] if len(alive) == 1 else None)


def _decode(status: int) -> int:
    return -(status & 0x7F) if status & 0x7F else status >> 8 & 0xFF
