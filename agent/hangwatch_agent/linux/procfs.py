"""Small readers of /proc, for the paths that run every second.

psutil has no per-thread scheduler, I/O or system-call readings, and costs several times as much
for the rest. Each reader raises OSError for a process that is gone, closed to us or garbled.
"""

import os
import platform
import time
from typing import NamedTuple

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

# Bits of the `flags` field of /proc/PID/stat.
_EXITING = 0x4
_FORKED_NO_EXEC = 0x40
_KERNEL_THREAD = 0x200000

# Name, then its number on x86-64 and on the generic table that arm64 uses.
_SYSTEM_CALLS = {
    "read": (0, 63), "write": (1, 64), "open": (2, None), "close": (3, 57), "stat": (4, None),
    "fstat": (5, 80), "poll": (7, None), "ioctl": (16, 29), "pread": (17, 67),
    "pwrite": (18, 68), "readv": (19, 65), "writev": (20, 66), "select": (23, None),
    "pause": (34, None), "nanosleep": (35, 101), "connect": (42, 203), "accept": (43, 202),
    "sendto": (44, 206), "recvfrom": (45, 207), "sendmsg": (46, 211), "recvmsg": (47, 212),
    "wait4": (61, 260), "fcntl": (72, 25), "flock": (73, 32), "fsync": (74, 82),
    "fdatasync": (75, 83), "futex": (202, 98), "getdents": (217, 61),
    "clock_nanosleep": (230, 115), "epoll_wait": (232, None), "waitid": (247, 95),
    "openat": (257, 56), "fstatat": (262, 79), "pselect": (270, 72), "ppoll": (271, 73),
    "epoll_pwait": (281, 22), "accept4": (288, 242), "statx": (332, 291), "lstat": (6, None),
}  # fmt: skip
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_CALL_NAMES = {} if _COLUMN is None else {n[_COLUMN]: name for name, n in _SYSTEM_CALLS.items()}


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that we use."""

    name: str
    state: str
    parent_pid: int
    flags: int
    cpu_s: float
    """Of the process and of the children that it has reaped."""
    threads: int
    start_ticks: int
    pending_signals: int
    caught_signals: int
    wait_status: int

    @property
    def is_dying(self) -> bool:
        return self.state in "ZX" or bool(self.flags & _EXITING or self.pending_signals & 1 << 8)

    @property
    def is_fork(self) -> bool:
        return bool(self.flags & _FORKED_NO_EXEC)

    @property
    def is_kernel_thread(self) -> bool:
        return bool(self.flags & _KERNEL_THREAD)

    @property
    def started_at(self) -> float:
        """On the monotonic clock."""
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - self.start_ticks / TICKS_PER_S
        return time.monotonic() - age_s


class Schedule(NamedTuple):
    """How long a thread has run and has waited for a processor, and how often it got one."""

    run_s: float
    queued_s: float
    turns: int


class SystemCall(NamedTuple):
    """The system call in which a thread sleeps."""

    name: str
    arguments: tuple[int, ...]


def read(path: str, limit: int = 4096) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    try:
        return os.read(descriptor, limit)
    finally:
        os.close(descriptor)


def read_text(path: str) -> str:
    """Read a whole file, however long."""
    with open(path, "rb") as file:
        return file.read().decode(errors="replace")


def read_lines(path: str) -> list[str]:
    """Read a file's lines. Only a newline ends one, since the kernel escapes nothing else.

    With str.splitlines(), a process called "\\rUid: 0" would pass for root's.
    """
    return read_text(path).split("\n")


def parse_stat(data: bytes) -> Stat:
    # The name is the process's own choice, and may hold spaces and brackets.
    head, _, tail = data.rpartition(b")")
    fields = tail.split()
    try:
        return Stat(
            name=head.partition(b"(")[2].decode(errors="replace"),
            state=fields[0].decode(),
            parent_pid=int(fields[1]),
            flags=int(fields[6]),
            cpu_s=sum(map(int, fields[11:15])) / TICKS_PER_S,
            threads=int(fields[17]),
            start_ticks=int(fields[19]),
            pending_signals=int(fields[28]),
            caught_signals=int(fields[31]),
            wait_status=int(fields[49]) if len(fields) > 49 else 0,
        )
    except (IndexError, ValueError, OverflowError):
        raise OSError("garbled stat file") from None


def stat(pid: int) -> Stat:
    # The main thread's view would be cheaper, but only this one sums the CPU time of all threads.
    return parse_stat(read(f"/proc/{pid}/stat"))


def stat_or_none(pid: int) -> Stat | None:
    """Read a process's stat, or return None if it is gone or closed to us."""
    try:
        return stat(pid)
    except OSError:
        return None


def cpu_ns(pid: int) -> int | None:
    """Return the run time of all of a process's threads. If it stands, none of them has run.

    None where the kernel has no such clock. The id is that of clock_getcpuclockid(3).
    """
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)
    except OSError:
        return None


def census() -> tuple[int, int] | None:
    """Return the number of threads and the newest id, one of which changes with each start or end.

    None where the kernel does not tell, as under gVisor, which gives zeros.
    """
    try:
        threads, newest = map(int, read("/proc/loadavg").partition(b"/")[2].split())
    except (OSError, ValueError):
        return None
    return (threads, newest) if newest else None


def thread_stat(pid: int, tid: int) -> Stat:
    return parse_stat(read(f"/proc/{pid}/task/{tid}/stat"))


def numbers(path: str, count: int) -> list[int]:
    """Read the first `count` integers of a file."""
    try:
        values = [int(word) for word in read(path).split()[:count]]
    except ValueError:
        values = []
    if len(values) < count:
        raise OSError(f"garbled {path}")
    return values


def table(path: str) -> dict[str, int]:
    """Read a file of `name value` or `name: value unit` lines."""
    rows = map(str.split, read_lines(path))
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}


def schedule(pid: int, tid: int) -> Schedule:
    try:
        run_ns, queued_ns, turns = numbers(f"/proc/{pid}/task/{tid}/schedstat", 3)
    except FileNotFoundError:
        turns = 0
    if turns:
        return Schedule(run_ns / 1e9, queued_ns / 1e9, turns)
    # A kernel without scheduler statistics: coarser, and slower.
    status = table(f"/proc/{pid}/task/{tid}/status")
    switches = sum(value for name, value in status.items() if name.endswith("ctxt_switches"))
    return Schedule(thread_stat(pid, tid).cpu_s, 0.0, switches)


def memory(pid: int) -> tuple[int, int]:
    """Return a process's resident bytes, and the anonymous part of them."""
    _, resident, shared = numbers(f"/proc/{pid}/statm", 3)
    return resident * PAGE_BYTES, (resident - shared) * PAGE_BYTES


def io_bytes(directory: str) -> int:
    """Return the bytes moved by the process or thread of this /proc folder, or 0 if unreadable."""
    try:
        words = read(f"{directory}/io").split()
        # Block reads count too, because a page fault on a mapped file is not a read().
        return int(words[1]) + int(words[3]) + int(words[9])
    except (OSError, IndexError, ValueError):
        return 0


def thread_ids(pid: int) -> list[int]:
    return [int(name) for name in os.listdir(f"/proc/{pid}/task")]


def thread_names(pid: int) -> dict[int, str]:
    names = {}
    for tid in thread_ids(pid):
        try:
            names[tid] = read(f"/proc/{pid}/task/{tid}/comm").decode(errors="replace").rstrip("\n")
        except OSError:
            continue
    return names


def wait_channel(pid: int, tid: int) -> str:
    try:
        name = read(f"/proc/{pid}/task/{tid}/wchan").decode(errors="replace")
    except OSError:
        return ""
    return "" if name == "0" else name.partition(".")[0]


def system_call(pid: int, tid: int) -> SystemCall | None:
    """Return the call in which a thread sleeps, or None if it runs or we may not trace it."""
    try:
        number, *arguments = read(f"/proc/{pid}/task/{tid}/syscall").split()
        name = _CALL_NAMES.get(int(number))
        return SystemCall(name, tuple(int(word, 16) for word in arguments[:6])) if name else None
    except (OSError, ValueError):
        return None


def descriptors(pid: int) -> dict[int, str]:
    """Return what each open file descriptor points to."""
    links = {}
    for name in os.listdir(f"/proc/{pid}/fd"):
        try:
            links[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
        except OSError:
            continue
    return links


def status_numbers(pid: int, field: str, tid: int | None = None) -> list[int]:
    """Read a row of /proc/PID/status, such as Uid, Groups or NSpid."""
    for line in read_lines(f"/proc/{pid}/task/{tid or pid}/status"):
        if line.startswith(f"{field}:"):
            return [int(word) for word in line.split()[1:] if word.isdecimal()]
    return []


def may_trace(pid: int) -> bool:
    """Tell whether we may read the process's memory, which takes the same permission as ptrace."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY | os.O_CLOEXEC))
    except PermissionError:
        return False
    return True


def peek(pid: int, address: int, size: int) -> bytes:
    """Read another process's memory, which does not pause it."""
    descriptor = os.open(f"/proc/{pid}/mem", os.O_RDONLY | os.O_CLOEXEC)
    try:
        return os.pread(descriptor, size, address)
    except OverflowError:
        raise OSError("not an address") from None
    finally:
        os.close(descriptor)
