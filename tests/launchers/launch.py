"""Starts a case under its launcher, and ends every process of it afterwards."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from launchers.cases import WORLD_SIZE, Case
from launchers.slurm_cluster import slurm_cluster, slurm_is_installed

_STATIC = "--master_addr=127.0.0.1 --master_port={port}"
_C10D = "--rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:{port} --local-addr=127.0.0.1"
_TORCHRUN = "{python} -m torch.distributed.run --nproc_per_node={size}"
# A PyTorchJob sets RANK for the whole container. The trailing `:` keeps the shell from exec'ing.
_PODS = (
    "sh -c 'for pod in $(seq 0 {last}); do "
    'RANK=$pod WORLD_SIZE={size} sh -c "%s; :" & done; wait\''
)

COMMANDS = {
    "python": "{python} {job}",
    "torchrun": f"{_TORCHRUN} {_STATIC} {{job}}",
    "torchrun_c10d": f"{_TORCHRUN} {_C10D} {{job}}",
    "torchrun_restarts": f"{_TORCHRUN} {_C10D} --max-restarts=1 {{job}}",
    "distributed_launch": (
        f"{{python}} -m torch.distributed.launch --nproc_per_node={{size}} {_STATIC} {{job}}"
    ),
    "pytorchjob": _PODS % "{python} {job}",
    "pytorchjob_torchrun": (f"env RANK=0 WORLD_SIZE=1 sh -c '{_TORCHRUN} {_STATIC} {{job}}; :'"),
    "mpirun": (
        "mpirun --allow-run-as-root --oversubscribe --bind-to none "
        "--mca oob_tcp_if_include lo -n {size} {python} {job}"
    ),
    # srun's tasks are children of slurmstepd, so a wrapper has to go inside.
    "srun": "srun --ntasks={size} {wrapper} {python} {job}",
    "srun_torchrun": f"srun --ntasks=1 {{wrapper}} {_TORCHRUN} {_STATIC} {{job}}",
    # --multi_gpu only selects torchrun as the launcher. The jobs ask for the CPU themselves.
    "accelerate": (
        "{bin}/accelerate launch --multi_gpu --num_processes={size} --num_machines=1 "
        "--main_process_ip=127.0.0.1 --main_process_port={port} {job}"
    ),
    "deepspeed": f"{{bin}}/deepspeed --num_accelerators={{size}} {_STATIC} {{job}}",
}
_NEED_AN_ADDRESS = ("pytorchjob", "pytorchjob_torchrun", "mpirun", "srun")


def interpreter(environment: str | None) -> Path:
    if environment is None:
        return Path(sys.executable)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("HANGWATCH_TEST_ENVS") or cache / "hangwatch-test-envs")
    return root / environment / "bin" / "python"


def missing_part(case: Case) -> str | None:
    """The part of setup.sh that `case` needs and this machine lacks."""
    if not interpreter(case.environment).exists():
        return case.environment
    if case.launcher.startswith("srun") and not slurm_is_installed():
        return "system"
    return "system" if case.launcher == "mpirun" and not shutil.which("mpirun") else None


@dataclass(frozen=True)
class Job:
    process: subprocess.Popen[bytes]
    log: Path

    def announced(self) -> dict[int, int]:
        """The pid of each rank that has said which it is."""
        found = re.findall(r"rank (\d+) is pid (\d+)", self.log.read_text(errors="replace"))
        return {int(rank): int(pid) for rank, pid in found}

    def wait_for_ranks(self, timeout_s: float = 240) -> dict[int, int]:
        deadline = time.monotonic() + timeout_s
        while len(pids := self.announced()) < WORLD_SIZE:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the ranks did not start:\n{self.log.read_text()}")
            time.sleep(0.1)
        return pids

    def processes(self) -> list[psutil.Process]:
        """The launcher, the ranks (under srun they are not its children) and their descendants."""
        found = []
        for pid in (self.process.pid, *self.announced().values()):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                found += [process, *process.children(recursive=True)]
        return list(dict.fromkeys(found))


@contextmanager
def launch(
    case: Case, folder: Path, wrapper: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> Iterator[Job]:
    """Run `case` in `folder`, behind the command `wrapper`, with `env` added."""
    python, port = interpreter(case.environment), free_port()
    template = COMMANDS[case.launcher]
    command = (template if "{wrapper}" in template else f"{{wrapper}} {template}").format(
        wrapper=shlex.join(wrapper),
        python=shlex.quote(str(python)),
        bin=shlex.quote(str(python.parent)),
        job=shlex.join([str(case.script), *case.arguments]),
        port=port,
        size=WORLD_SIZE,
        last=WORLD_SIZE - 1,
    )
    variables = {
        **os.environ,
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu",
        "HF_HUB_OFFLINE": "1",
        **(env or {}),
    }
    if case.launcher in _NEED_AN_ADDRESS:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with ExitStack() as stack:
        if case.launcher.startswith("srun"):
            variables |= stack.enter_context(slurm_cluster())
        log = folder / "job.log"
        process = subprocess.Popen(
            shlex.split(command),
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("ab")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        job = Job(process, log)
        stack.callback(_kill, job)
        yield job


def _kill(job: Job) -> None:
    for process in job.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.process.wait()


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port: int = listener.getsockname()[1]
        return port
