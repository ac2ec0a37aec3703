"""Why a reading is closed to this user, and the fix that fits this machine."""

import os
from pathlib import Path
from typing import Literal

Setting = Literal["host", "docker", "kubernetes", "slurm"]

_CAP_SYS_PTRACE = 19


def setting() -> Setting:
    """Where this process runs."""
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


def has_ptrace_capability() -> bool:
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith("CapEff:"):
            return bool(int(line.split()[1], 16) >> _CAP_SYS_PTRACE & 1)
    return False


def ptrace_remedy(pid: int | None = None) -> str:
    grant = {
        "host": "run the agent as root",
        "docker": "start the container with `--cap-add SYS_PTRACE`",
        "kubernetes": "add SYS_PTRACE to the agent's `securityContext.capabilities`",
        "slurm": "ask an administrator to run hangwatch-agent as a service",
    }[setting()]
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
            "kernel.yama.ptrace_scope is 1: launch the job with `hangwatch run -- COMMAND`, "
            f"which needs no privilege, or {grant}."
        )
    if scope == 2:
        return f"kernel.yama.ptrace_scope is 2, which needs CAP_SYS_PTRACE: {grant}."
    return f"A seccomp, AppArmor or SELinux policy may forbid it: {grant}."
