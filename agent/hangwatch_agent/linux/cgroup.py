"""The memory limits above a process: its cgroups, v1 or v2, and the host's own memory."""

import glob
import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from hangwatch_agent.linux import procfs


class Usage(NamedTuple):
    """The memory in use under one limit."""

    scope: str
    limit_bytes: int
    used_bytes: int
    """Without page cache, which the kernel gives up before it kills."""
    folder: str = ""


@dataclass(frozen=True)
class Cgroup:
    """A process's control group, as a folder that we can read."""

    folder: str
    mount: str
    version: int

    @classmethod
    def of(cls, pid: int, proc: str = "/proc", controller: str = "memory") -> "Cgroup | None":
        """Find a process's cgroup in the controller's v1 hierarchy, or else in that of v2."""
        rows = [row.split(":", 2) for row in procfs.read_lines(f"{proc}/{pid}/cgroup")]
        paths = {name: row[2] for row in rows if len(row) == 3 for name in row[1].split(",")}
        version = 1 if controller and controller in paths else 2
        path = paths.get(controller if version == 1 else "")
        for line in procfs.read_lines(f"{proc}/self/mountinfo"):
            mounted, about = (part.split() for part in line.partition(" - ")[::2])
            if path is None or len(mounted) < 5 or len(about) < 3:
                continue
            is_v1 = about[0] == "cgroup" and controller in about[2].split(",")
            if is_v1 if version == 1 else about[0] == "cgroup2":
                root, mount = map(_unescape, mounted[3:5])
                if folder := _locate(pid, path, mount, root):
                    return cls(folder, mount, version)
        return None

    def ancestors(self) -> list[str]:
        """Return its folder and those above it, where Slurm and Kubernetes put their limits."""
        folders = [self.folder]
        while len(folders[-1]) > len(self.mount):
            folders.append(os.path.dirname(folders[-1]))
        return folders

    def limits(self, below_bytes: int) -> dict[str, int]:
        name = "memory.limit_in_bytes" if self.version == 1 else "memory.max"
        found = {}
        for folder in self.ancestors():
            if 0 < (limit := _setting(f"{folder}/{name}")) < below_bytes:
                found[folder] = limit
        return found

    def usage(self, folder: str, limit_bytes: int) -> Usage:
        name, prefix = (
            ("memory.usage_in_bytes", "total_") if self.version == 1 else ("memory.current", "")
        )
        stat = procfs.table(f"{folder}/memory.stat")
        cached = sum(
            stat.get(prefix + key, 0)
            for key in ("inactive_file", "active_file", "slab_reclaimable")
        )
        used = max(0, procfs.numbers(f"{folder}/{name}", 1)[0] - cached)
        return Usage(scope_of(folder.removeprefix(self.mount)), limit_bytes, used, folder)

    def oom_kills(self) -> tuple[str, int] | None:
        """Return the nearest count of OOM kills that covers this cgroup, and its file."""
        name = "memory.oom_control" if self.version == 1 else "memory.events"
        # Only v2 counts descendants, and there a leaf may have no memory files of its own.
        for folder in self.ancestors()[: 1 if self.version == 1 else None]:
            if (count := oom_kill_count(f"{folder}/{name}")) is not None:
                return f"{folder}/{name}", count
        return None

    def kills_as_group(self) -> list[str]:
        """Return the folders in which one OOM kill takes every process."""
        return [folder for folder in self.ancestors() if _setting(f"{folder}/memory.oom.group")]


def host_usage(proc: str = "/proc") -> Usage:
    info = procfs.table(f"{proc}/meminfo")
    total = (info.get("MemTotal", 0) + info.get("SwapTotal", 0)) << 10
    available = (info.get("MemAvailable", 0) + info.get("SwapFree", 0)) << 10
    return Usage("host", total, max(0, total - available))


def oom_kill_count(path: str) -> int | None:
    try:
        return procfs.table(path).get("oom_kill")
    except OSError:
        return None


def members(folder: str) -> list[int]:
    """Return the processes in a cgroup and below it; for no folder, those of the host."""
    if not folder:
        return [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    return [pid for parent, _, _ in os.walk(folder) for pid in _own_members(parent)]


def scope_of(path: str) -> str:
    """Return what an operator calls the cgroup at this path."""
    if "slurm" in path or re.search(r"/job_\d+", path):
        return "Slurm step" if "/step_" in path else "Slurm job"
    if "kubepods" in path:
        if re.search(r"pod[0-9a-f][^/]*$", path):
            return "pod"
        return "container" if re.search("pod[0-9a-f]", path) else "Kubernetes node"
    if not path.strip("/") or re.search("docker|libpod|containerd|lxc", path):
        return "container"
    return f"cgroup {os.path.basename(path)}"


def _setting(path: str) -> int:
    """Return a setting's number, or 0 for "max" and for a file that this cgroup lacks."""
    try:
        return procfs.numbers(path, 1)[0]
    except OSError:
        return 0


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-3][0-7]{2})", lambda escape: chr(int(escape[1], 8)), field)


def _locate(pid: int, path: str, mount: str, mount_root: str) -> str | None:
    """Return the folder of the cgroup at `path`. Both paths are within our cgroup namespace."""
    steps, root = ([name for name in p.split("/") if name] for p in (path, mount_root))
    climbs = steps.count("..")
    if set(root) == {".."} and climbs < len(root):
        # The host's tree, mounted into our container: the kernel hides the names above our own.
        hidden = ["*"] * (len(root) - climbs)
        pattern = os.path.join(glob.escape(mount), *hidden, *map(glob.escape, steps[climbs:]))
        return next((folder for folder in glob.glob(pattern) if pid in _own_members(folder)), None)
    if steps[: len(root)] != root or ".." in steps[len(root) :]:
        return None
    folder = os.path.join(mount, *steps[len(root) :])
    return folder if os.path.isdir(folder) else None


def _own_members(folder: str) -> list[int]:
    try:
        return [int(word) for word in procfs.read_text(f"{folder}/cgroup.procs").split()]
    except (OSError, ValueError):
        return []
