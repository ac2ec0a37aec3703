"""OOM kills and GPU errors from the kernel's log, where this user may read it."""

import os
import re
import time
from collections import deque
from typing import NamedTuple

from hangwatch_proto.formats.xids import xid_in

_KMSG_DEVICE = os.makedev(1, 11)
_KILL = re.compile(r"(?:[\w ()]{1,60}: )?Killed process (\d{1,9}) \(")


class OomKill(NamedTuple):
    """A line in which the kernel says that it killed a process for memory."""

    at: float
    pid: int
    """In the host's PID namespace."""
    text: str


class LoggedXid(NamedTuple):
    """A line in which NVIDIA's driver reports an error of a GPU."""

    at: float
    bus: str
    code: int


class KernelLog:
    """Reads /dev/kmsg, and keeps the latest OOM kills and GPU errors."""

    def __init__(self, path: str = "/dev/kmsg") -> None:
        self.kills: deque[OomKill] = deque(maxlen=64)
        self.xids: deque[LoggedXid] = deque(maxlen=64)
        self._descriptor = _open(path)
        self._drained_at = 0.0

    @property
    def readable(self) -> bool:
        return self._descriptor is not None

    def poll(self) -> None:
        while self._descriptor is not None:
            try:
                record = os.read(self._descriptor, 8192)
            except BrokenPipeError:  # The ring overran us; the next read goes on.
                continue
            except OSError:
                record = b""
            if not record:
                self._drained_at = time.monotonic()
                return
            self.take(record.decode(errors="replace"))

    def take(self, record: str) -> None:
        header, _, text = record.partition("\n")[0].partition(";")
        fields = header.split(",")
        # Anyone with the right can write to the log, but only the kernel uses facility 0.
        if len(fields) < 3 or fields[0] not in tuple("01234567") or not fields[2].isdecimal():
            return
        # The log's clock drifts from ours by minutes over a long uptime.
        at = min(max(int(fields[2][:18]) / 1e6, self._drained_at), time.monotonic())
        # At the start only: further on, the kernel quotes names that a job may have chosen.
        if kill := _KILL.match(text):
            self.kills.append(OomKill(at, int(kill[1]), text.partition(" total-vm")[0]))
        elif xid := xid_in(text, at_start=True):
            self.xids.append(LoggedXid(at, xid.bus, xid.code))


def _open(path: str) -> int | None:
    try:
        # Some containers link it to the console or to /dev/null, where silence proves nothing.
        is_real = os.stat(path).st_rdev == _KMSG_DEVICE
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK) if is_real else None
    except OSError:
        return None
