"""Opens the socket and the exit file that a probe keeps among its process's descriptors.

The job decides what those descriptors really are, so each is checked before it is used.
"""

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Callable, Iterator

_NUMBERS = range(200, (1 << 16) + 16)
"""A probe takes the last of these that its process's limit on open files allows."""
_SOCKET_NAME, _EXIT_FILE_NAME = "hangwatch-probe-socket", "hangwatch-probe-exit"


def connect(pid: int) -> socket.socket | None:
    """Return a socket to the probe in this very process, or None if it has none that we may use."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with contextlib.suppress(OSError), _pinned(pid, _SOCKET_NAME, stat.S_ISSOCK) as path:
        link.connect(path)
        credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        peer, _, _ = struct.unpack("=iII", credentials)
        if peer == pid:
            return link
    link.close()
    return None


def open_exit_file(pid: int) -> int | None:
    """Return a descriptor of the file that the process writes as it dies."""
    with contextlib.suppress(OSError), _pinned(pid, _EXIT_FILE_NAME, stat.S_ISREG) as path:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    return None


@contextlib.contextmanager
def _pinned(pid: int, name: str, is_right_type: Callable[[int], bool]) -> Iterator[str]:
    """Yield a path to the process's nameless file, which it can no longer swap for another."""
    descriptor = os.open(_find(pid, name), os.O_PATH)
    try:
        status, owner = os.fstat(descriptor), os.stat(f"/proc/{pid}").st_uid
        if not is_right_type(status.st_mode) or status.st_nlink or status.st_uid != owner:
            raise PermissionError("not the probe's file")
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _find(pid: int, name: str) -> str:
    numbers = map(int, os.listdir(f"/proc/{pid}/fd"))
    for number in sorted((number for number in numbers if number in _NUMBERS), reverse=True):
        with contextlib.suppress(FileNotFoundError):
            if name in os.readlink(path := f"/proc/{pid}/fd/{number}"):
                return path
    raise FileNotFoundError(name)
