"""OOM kills and GPU errors from the kernel's log, where this user may read it."""

import os
import re
import time
from collections import deque
from typing import NamedTuple

_KILL = re.compile(r"Killed process (\d+) \(")
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:]+)[^)]*\): (\d+)")


class OomKill(NamedTuple):
    at: float
    pid: int
    """In the host's PID namespace."""
    text: str


class LoggedXid(NamedTuple):
    at: float
    bus: str
    code: int


class KernelLog:
    def __init__(self, path: str = "/dev/kmsg") -> None:
        self.kills: deque[OomKill] = deque(maxlen=64)
        self.xids: deque[LoggedXid] = deque(maxlen=64)
        try:
            self._descriptor: int | None = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            self._descriptor = None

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
                return
            if not record:
                return
            self.take(record.decode(errors="replace"))

    def take(self, record: str) -> None:
        header, _, text = record.partition("\n")[0].partition(";")
        fields = header.split(",")
        # Anyone with the right can write to the log, but only the kernel uses facility 0.
        if len(fields) < 3 or fields[0] not in tuple("01234567") or not fields[2].isdecimal():
            return
        at = min(int(fields[2][:18]) / 1e6, time.monotonic())
        if kill := _KILL.search(text):
            self.kills.append(OomKill(at, int(kill[1]), text.partition(" total-vm")[0]))
        elif xid := _XID.search(text):
            self.xids.append(LoggedXid(at, xid[1].lower(), int(xid[2])))
