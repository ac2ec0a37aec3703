"""The descriptors through which an agent finds the probe.

They have no name in any folder. An agent opens them as /proc/PID/fd/N, which works from outside a
container too. The kernel allows that only to the same user and to holders of CAP_SYS_PTRACE, and
that is the probe's whole check of who may talk to it. User ids would not do: a root agent has none
in a job's user namespace.
"""

from __future__ import annotations

import _socket
import os

# Bound now, before anything like eventlet replaces them.
from _socket import socket
from fcntl import F_DUPFD_CLOEXEC, fcntl
from os import close, fstat, pwrite, write
from resource import RLIMIT_NOFILE, getrlimit, setrlimit
from time import monotonic_ns

from .support import json_line, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_LOWEST_NUMBER, _OUR_NUMBERS = 200, 16
_NUMBERS_END = 1 << 16
"""The kernel's table of descriptors takes 8 bytes for each number up to the highest in use."""
SOCKET_NAME, EXIT_FILE_NAME = "hangwatch-probe-socket", "hangwatch-probe-exit"
_O_PATH = getattr(os, "O_PATH", 0o10000000)
"""conda's builds of older Pythons lack the name."""
_FOLDERS = ("/dev/shm", "/tmp")
_HEAD_BYTES = 4096
"""The start of the exit file is kept for one message that is written again and again."""


class Descriptor:
    """An open file of the probe's, at one of the last numbers that the job's limit allows.

    A job may close every descriptor and open others. The kernel always gives out the lowest free
    number, so these are the last that the job would get. Each use that could harm another file
    checks it all the same.
    """

    def __init__(self, number: int) -> None:
        """Takes `number` over, and moves it out of the job's way."""
        try:
            end = min(getrlimit(RLIMIT_NOFILE)[0], _NUMBERS_END)
            self.number = fcntl(number, F_DUPFD_CLOEXEC, max(_LOWEST_NUMBER, end - _OUR_NUMBERS))
        finally:
            close(number)
        self._identity = self._identify()

    @property
    def is_ours(self) -> bool:
        return self._identify() == self._identity

    def close(self) -> None:
        if self.is_ours:
            close(self.number)
        self.number = -1

    def send(self, data: bytes) -> int:
        """Send some of the data. Unlike `write`, this does not count as the process's I/O."""
        return int(self.as_socket(lambda link: link.send(data, _socket.MSG_NOSIGNAL)))

    def receive(self) -> bytes:
        return bytes(self.as_socket(lambda link: link.recv(64)))

    def as_socket(self, action: Callable[[Any], Any]) -> Any:
        """Call `action` with a socket object. One that was kept would warn or be closed at exit."""
        link = socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, self.number)
        try:
            link.setblocking(False)
            return action(link)
        finally:
            link.detach()

    def _identify(self) -> tuple[int, int] | None:
        status = quietly(fstat, self.number)
        return (status.st_dev, status.st_ino) if status else None


class ExitFile:
    """A file in memory for what a process has to say as it dies.

    An agent keeps it open and reads it afterwards. Writing to it never waits for anyone.
    """

    def __init__(self) -> None:
        self.descriptor: Descriptor | None = None

    @property
    def is_open(self) -> bool:
        return self.descriptor is not None and self.descriptor.is_ours

    def open(self) -> None:
        number = quietly(lambda: os.memfd_create(EXIT_FILE_NAME))
        if number is None:
            number = _unnamed(EXIT_FILE_NAME, _create_file)
        os.lseek(number, _HEAD_BYTES, os.SEEK_SET)
        soft, hard = getrlimit(RLIMIT_NOFILE)
        # Beyond the job's limit if possible. The process has no other thread that could notice.
        quietly(setrlimit, RLIMIT_NOFILE, (max(soft, min(hard, _NUMBERS_END)), hard))
        try:
            self.descriptor = Descriptor(number)
        finally:
            quietly(setrlimit, RLIMIT_NOFILE, (soft, hard))

    def close(self) -> None:
        if self.descriptor:
            self.descriptor.close()

    def append(self, message: dict[str, Any]) -> None:
        line = json_line(message)
        if self.descriptor and self.is_open:
            write(self.descriptor.number, line)

    def replace_head(self, message: dict[str, Any]) -> bool:
        """Keep a message ready for a death that leaves no time to write, such as by SIGKILL.

        Return whether it was written.
        """
        line = json_line(message)
        if self.descriptor is None or len(line) > _HEAD_BYTES or not self.is_open:
            return False
        return pwrite(self.descriptor.number, line, 0) > 0


def listen() -> tuple[Descriptor, Descriptor]:
    """Return a listening socket, and the descriptor that stands in for its path."""
    listener = socket(_socket.AF_UNIX)

    def bind(path: str) -> int:
        listener.bind(path)
        return os.open(path, _O_PATH | os.O_NOFOLLOW)

    try:
        path = Descriptor(_unnamed(SOCKET_NAME, bind))
        # For an agent of another user. By now, only those who may read us can reach it.
        quietly(os.chmod, f"/proc/self/fd/{path.number}", 0o666)
        listener.setblocking(False)
        listener.listen(8)
        return Descriptor(listener.detach()), path
    finally:
        listener.close()


def _create_file(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def _unnamed(name: str, create: Callable[[str], int]) -> int:
    """Create a file in a private folder, where no other user can open it, and remove both."""
    for parent in filter(None, [*_FOLDERS, os.environ.get("TMPDIR")]):
        # In some builds, `os.urandom` would keep a descriptor open.
        folder = f"{parent}/hangwatch-{os.getpid()}-{monotonic_ns()}"
        try:
            os.mkdir(folder, 0o700)
        except OSError:
            continue
        number: int | None = quietly(create, f"{folder}/{name}")
        quietly(os.unlink, f"{folder}/{name}")
        os.rmdir(folder)
        if number is not None:
            return number
    raise OSError("no folder can be written")
