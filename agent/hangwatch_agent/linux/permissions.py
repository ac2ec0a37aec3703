"""Why a reading is closed to this user, and the fix that fits this machine."""

import os
from pathlib import Path
from typing import Literal

from hangwatch_agent.linux import procfs

Setting = Literal["host", "docker", "kubernetes", "slurm"]
Need = Literal["ptrace", "gpus", "cgroups", "kernel log", "pidfd", "state"]

_CAP_SYS_PTRACE = 19
_AS_SERVICE = "ask an administrator to run hangwatch-agent as a root service on each node"
_NEWER_KERNEL = "use Linux 5.3 or newer"

_GRANTS: dict[Need, dict[Setting, str]] = {
    "ptrace": {
        "host": "run the agent as root, with CAP_SYS_PTRACE",
        "docker": "start the container with `--cap-add SYS_PTRACE` and run the agent as its root",
        "kubernetes": "add SYS_PTRACE to the agent's `securityContext.capabilities`, with "
        "`runAsUser: 0`",
        "slurm": _AS_SERVICE,
    },
    "gpus": {
        "host": "make `nvidia-smi` work for this user, with libnvidia-ml.so.1 on the library path",
        "docker": "start the container with `--gpus all`",
        "kubernetes": "give the agent's container the NVIDIA runtime, NVIDIA_VISIBLE_DEVICES=all "
        "and NVIDIA_DRIVER_CAPABILITIES=utility",
        "slurm": "run hangwatch in the step that holds the GPUs: `srun --gpus-per-node=N "
        "hangwatch run -- COMMAND`",
    },
    "cgroups": {
        "host": "mount the cgroup file system at /sys/fs/cgroup, with the memory controller on",
        "docker": "start the container with `--cgroupns host -v /sys/fs/cgroup:/sys/fs/cgroup:ro`",
        "kubernetes": "mount the hostPath /sys/fs/cgroup, read-only, into the agent's container",
        "slurm": "ask an administrator for TaskPlugin=task/cgroup and ConstrainRAMSpace=yes",
    },
    "kernel log": {
        "host": "run the agent as root, or `sudo sysctl kernel.dmesg_restrict=0`",
        "docker": "start the container with `--cap-add SYSLOG --device /dev/kmsg:/dev/kmsg:r`",
        "kubernetes": "set `privileged: true` on the agent's container: no less opens /dev/kmsg",
        "slurm": _AS_SERVICE,
    },
    "pidfd": {
        "host": _NEWER_KERNEL,
        "docker": f"{_NEWER_KERNEL}, and a seccomp profile that allows pidfd_open",
        "kubernetes": f"{_NEWER_KERNEL}, and a `seccompProfile` that allows pidfd_open",
        "slurm": f"ask an administrator to {_NEWER_KERNEL}",
    },
    "state": {
        "host": "set HANGWATCH_STATE_DIR to a folder that this user can write",
        "docker": "start the container with `-v hangwatch:/state -e HANGWATCH_STATE_DIR=/state`",
        "kubernetes": "mount a writable volume, and set HANGWATCH_STATE_DIR to it",
        "slurm": "set HANGWATCH_STATE_DIR to a folder of yours that all nodes share",
    },
}


def setting() -> Setting:
    """Return the kind of place in which this process runs."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "kubernetes"
    if "SLURM_JOB_ID" in os.environ:
        return "slurm"
    if Path("/.dockerenv").exists() or Path("/run/.containerenv").exists():
        return "docker"
    return "host"


def yama_scope() -> int:
    try:
        return int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    except (OSError, ValueError):
        return 0


def may_read_other_users() -> bool:
    rows = (line.split() for line in procfs.read_lines("/proc/self/status"))
    effective = next((int(row[1], 16) for row in rows if row[:1] == ["CapEff:"]), 0)
    return os.geteuid() == 0 and bool(effective >> _CAP_SYS_PTRACE & 1)


def remedy(need: Need) -> str:
    grant = _GRANTS[need][setting()]
    return f"{grant[0].upper()}{grant[1:]}."


def ptrace_remedy(pid: int | None = None) -> str:
    grant = _GRANTS["ptrace"][setting()]
    try:
        foreign = pid is not None and os.stat(f"/proc/{pid}").st_uid != os.geteuid()
    except OSError:
        foreign = False
    scope = yama_scope()
    if scope == 3:
        return "kernel.yama.ptrace_scope is 3, which only a reboot with a lower value undoes."
    if foreign:
        return f"The process belongs to another user: run the agent as that user, or {grant}."
    if scope == 1:
        return (
            "kernel.yama.ptrace_scope is 1: launch the job with `hangwatch run -- COMMAND`, which "
            f"needs no privilege, or {grant}."
        )
    if scope == 2:
        return f"kernel.yama.ptrace_scope is 2, which needs CAP_SYS_PTRACE: {grant}."
    return f"A seccomp, AppArmor or SELinux policy may forbid it: {grant}."
