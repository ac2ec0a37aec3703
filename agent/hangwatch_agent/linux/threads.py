"""Finds the thread ids under which /proc lists the threads that py-spy has seen."""

import struct
from collections.abc import Collection

from hangwatch_agent.linux import procfs

_TID_OFFSETS = (720, 208, 48, 32)
"""Of the id in `struct pthread`: glibc on x86-64 and on arm64, then musl on the same two."""


def our_ids(pid: int) -> dict[int, int]:
    """Map the thread ids that a process sees to ours. They differ across PID namespaces."""
    tids = procfs.thread_ids(pid)
    if len(procfs.status_numbers(pid, "NSpid")) < 2:
        return {tid: tid for tid in tids}
    ids = {}
    for tid in tids:
        try:
            ids.update(dict.fromkeys(procfs.status_numbers(pid, "NSpid", tid)[-1:], tid))
        except OSError:  # It has just ended.
            continue
    return ids


def ids_of_pthreads(pid: int, handles: Collection[int], living: Collection[int]) -> dict[int, int]:
    """Map `pthread_t` values to thread ids as the process sees them, which are among `living`.

    Before 3.11, Python keeps only the handle. It points to the C library's record of the thread,
    whose layout is private, so an offset counts only if it gives most threads ids of their own.
    """
    for offset in _TID_OFFSETS:
        found = {h: tid for h in handles if (tid := _integer_at(pid, h + offset)) in living}
        if len(set(found.values())) == len(found) > len(handles) / 2:
            return found
    return {}


def _integer_at(pid: int, address: int) -> int:
    try:
        return int(struct.unpack("=i", procfs.peek(pid, address, 4))[0])
    except (OSError, struct.error):
        return 0
