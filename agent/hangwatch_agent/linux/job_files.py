"""Reads a file as the job would: inside its root, and only if its user may.

A job chooses the file names in its own stacks, so an agent that runs as root must not take
them at face value.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from hangwatch_agent.linux import procfs
from hangwatch_proto.formats.values import unescaped

_MAX_BYTES = 4 << 20
_MAX_LINKS = 16
_READ, _SEARCH = 4, 1


class User(NamedTuple):
    """The user and groups that a job's process runs as."""

    uid: int
    groups: frozenset[int]

    @classmethod
    def of(cls, pid: int) -> "User":
        uids, gids = procfs.status_numbers(pid, "Uid"), procfs.status_numbers(pid, "Gid")
        if not uids:
            raise OSError("garbled status file")
        # The real id, because a set-uid program does not make its caller the file's reader.
        return cls(uids[0], frozenset(gids[:1] + procfs.status_numbers(pid, "Groups")))

    def require(self, descriptor: int, access: int) -> None:
        if self.uid in (0, os.geteuid()):
            return
        info = os.fstat(descriptor)
        shift = 6 if info.st_uid == self.uid else 3 if info.st_gid in self.groups else 0
        if not info.st_mode >> shift & access or (shift != 6 and _has_access_list(descriptor)):
            raise PermissionError(errno.EACCES, "closed to the job's user")


def read_as_job(pid: int, path: str) -> tuple[bytes, float]:
    """Return a regular file's contents and modification time, or raise OSError."""
    with _opened(pid, path) as (own_path, info):
        if not stat.S_ISREG(info.st_mode) or info.st_size > _MAX_BYTES:
            raise OSError(errno.EINVAL, "not a source file")
        with open(own_path, "rb") as file:
            return file.read(info.st_size), info.st_mtime


def list_as_job(pid: int, folder: str) -> list[str]:
    with _opened(pid, folder) as (own_path, _):
        return os.listdir(own_path)


def exists_as_job(pid: int, path: str) -> bool:
    try:
        with _opened(pid, path):
            return True
    except OSError:
        return False


def absolute(pid: int, path: str) -> str:
    """Return the path as seen from the job's root."""
    if path.startswith("/"):
        return path
    root, folder = (os.readlink(f"/proc/{pid}/{name}") for name in ("root", "cwd"))
    return f"{folder.removeprefix(root.rstrip('/'))}/{path}"


@contextlib.contextmanager
def _opened(pid: int, path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield a path by which we reach a file that the job's user may read, and its status."""
    user, path = User.of(pid), absolute(pid, unescaped(path))
    trail = [os.open(f"/proc/{pid}/root", os.O_PATH | os.O_DIRECTORY)]
    try:
        _walk(trail, path, user)
        user.require(trail[-1], _READ)
        yield f"/proc/self/fd/{trail[-1]}", os.fstat(trail[-1])
    except ValueError:
        raise OSError(errno.EINVAL, "not a path") from None
    finally:
        for descriptor in trail:
            os.close(descriptor)


def _walk(trail: list[int], path: str, user: User) -> None:
    """Follow links ourselves: the kernel would resolve them against our root, not the job's."""
    remaining, links = path.split("/")[::-1], 0
    while remaining:
        name = remaining.pop()
        if name in ("", "."):
            continue
        user.require(trail[-1], _SEARCH)
        if name == "..":
            if len(trail) > 1:
                os.close(trail.pop())
            continue
        trail.append(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=trail[-1]))
        if stat.S_ISLNK(os.fstat(trail[-1]).st_mode):
            links += 1
            if links > _MAX_LINKS:
                raise OSError(errno.ELOOP, "too many links")
            target = os.readlink("", dir_fd=trail[-1])
            os.close(trail.pop())
            while target.startswith("/") and len(trail) > 1:
                os.close(trail.pop())
            remaining += target.split("/")[::-1]


def _has_access_list(descriptor: int) -> bool:
    """Tell whether a file has an access list, with which its mode bits may promise too much."""
    try:
        return bool(os.getxattr(f"/proc/self/fd/{descriptor}", "system.posix_acl_access"))
    except OSError:
        return False
