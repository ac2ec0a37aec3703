"""A private Slurm cluster on loopback, from the slurm-wlm and munge packages."""

from __future__ import annotations

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sinfo", "squeue", "srun", "scancel")

# The node claims more CPUs than it may have, so that every rank gets a task slot.
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket
CredType=cred/munge
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool/%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
PlugStackConfig={root}/plugstack.conf
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
{nodes}
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def slurm_is_installed() -> bool:
    return all(shutil.which(program, path=_SEARCH_PATH) for program in _PROGRAMS)


@contextmanager
def slurm_cluster(nodes: int = 1) -> Iterator[dict[str, str]]:
    """Run the cluster, and yield the variables that point srun and sbatch at it.

    Its nodes are all this machine. Slurm reads plugstack.conf, beside SLURM_CONF, at each launch.
    Jobs that are still running at the end are cancelled.
    """
    with ExitStack() as stack:
        # Not pytest's tmp_path: socket paths in it can pass the kernel's 108-byte limit.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        names = [f"127.0.0.{number + 1}" for number in range(nodes)]  # So that they resolve.
        variables = {"SLURM_CONF": str(_configure(root, names))}
        env = {**os.environ, **variables, "PATH": _SEARCH_PATH}
        log = stack.enter_context((root / "daemons.log").open("w"))

        def start(*command: str) -> None:
            daemon = subprocess.Popen(
                command, env=env, cwd=root, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            stack.callback(_stop, daemon)

        def ask(*command: str) -> str:
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
            return done.stdout.strip()

        def wait_for(what: str, condition: Callable[[], bool]) -> None:
            deadline = time.monotonic() + 45
            while not condition():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"waited for {what}:\n{Path(log.name).read_text()}")
                time.sleep(0.1)

        start(
            "munged",
            "--foreground",
            "--force",
            *(f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")),
            f"--socket={root}/munge.socket",
        )
        wait_for("munged to start", (root / "munge.socket").exists)
        start("slurmctld", "-D")
        for name in names:
            start("slurmd", "-D", "-N", name)
        wait_for("the nodes to be idle", lambda: ask("sinfo", "-h", "-o", "%T") == "idle")
        try:
            yield variables
        finally:
            ask("scancel", "--partition=main")
            wait_for("the jobs to end", lambda: not ask("squeue", "-h"))


def _configure(root: Path, names: list[str]) -> Path:
    for folder in ("state", "spool", *(f"spool/{name}" for name in names)):
        (root / folder).mkdir()
    key = root / "munge.key"
    key.touch(mode=0o600)
    key.write_bytes(os.urandom(128))
    with ExitStack() as stack:
        controller_port, *node_ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(len(names) + 1)
        ]
    host = socket.gethostname().partition(".")[0]
    nodes = [
        f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=16"
        for name, port in zip(names, node_ports, strict=True)
    ]
    text = _CONFIG.format(
        root=root,
        host=host,
        user=getpass.getuser(),
        controller_port=controller_port,
        nodes="\n".join(nodes),
    )
    config = root / "slurm.conf"
    config.write_text(text)
    return config


def _stop(daemon: subprocess.Popen[bytes]) -> None:
    daemon.terminate()
    try:
        daemon.wait(timeout=10)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
