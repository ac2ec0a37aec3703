"""A private one-node Slurm cluster on loopback, from the slurm-wlm and munge packages."""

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
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket
CredType=cred/munge
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def slurm_is_installed() -> bool:
    return all(shutil.which(program, path=_SEARCH_PATH) for program in _PROGRAMS)


@contextmanager
def slurm_cluster() -> Iterator[dict[str, str]]:
    """Run the cluster, and yield the variables that point srun and sbatch at it.

    Jobs that are still running at the end are cancelled.
    """
    with ExitStack() as stack:
        # Not pytest's tmp_path: socket paths in it can pass the kernel's 108-byte limit.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        variables = {"SLURM_CONF": str(_configure(root))}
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
        start("slurmd", "-D")
        wait_for("the node to be idle", lambda: ask("sinfo", "-h", "-o", "%T") == "idle")
        try:
            yield variables
        finally:
            ask("scancel", "--partition=main")
            wait_for("the jobs to end", lambda: not ask("squeue", "-h"))


def _configure(root: Path) -> Path:
    for folder in ("state", "spool"):
        (root / folder).mkdir()
    key = root / "munge.key"
    key.touch(mode=0o600)
    key.write_bytes(os.urandom(128))
    with socket.socket() as controller, socket.socket() as node:
        controller.bind(("127.0.0.1", 0))
        node.bind(("127.0.0.1", 0))
        text = _CONFIG.format(
            root=root,
            host=socket.gethostname().partition(".")[0],
            user=getpass.getuser(),
            controller_port=controller.getsockname()[1],
            node_port=node.getsockname()[1],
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
