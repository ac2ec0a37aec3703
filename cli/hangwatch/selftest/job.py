"""Starts `train.py` under `hangwatch run`, and ends every process that comes of it."""

import contextlib
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from hangwatch.selftest.cases import SCRIPT
from hangwatch.selftest.platform import Platform
from hangwatch_proto.address import Address
from hangwatch_proto.environment import user_environment

REQUESTS_TO_STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_STATE_VARIABLE = "HANGWATCH_STATE_DIR"
_ENDING_S = 20.0


@contextlib.contextmanager
def launch(
    case: str, platform: Platform, folder: Path, coordinator: Address
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a case for the length of a `with` block.

    The job writes the files `output` and, at its fault, `fault` into `folder`.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = ["--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}"]
    watch = [sys.executable, "-m", "hangwatch", "run", f"--coordinator={coordinator}", "--"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={platform.ranks}"]
    script = [str(shutil.copy(SCRIPT, folder)), platform.backend, case]
    process = None
    try:
        with (folder / "output").open("wb") as log:
            process = subprocess.Popen(
                [*watch, *torchrun, *master, *script],
                cwd=folder,
                env=_environment(folder),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        yield process
    finally:
        with _undisturbed():
            if process:
                process.kill()
                process.wait()
            _end_processes(folder)


def _environment(folder: Path) -> dict[str, str]:
    """Return the user's environment without their own settings for hangwatch and torchrun."""
    kept = {
        name: value
        for name, value in user_environment().items()
        if name == "HANGWATCH_PY_SPY" or not name.startswith(("HANGWATCH_", "PET_"))
    }
    return kept | {
        _STATE_VARIABLE: str(folder),
        "TMPDIR": str(folder),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def _end_processes(folder: Path) -> None:
    """Kill the job's processes, found by their environment since many have left its session."""
    deadline = time.monotonic() + _ENDING_S
    while time.monotonic() < deadline and (
        ours := [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_STATE_VARIABLE) == str(folder)
        ]
    ):
        for process in ours:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Holds back Ctrl-C and the like until the block is done."""
    held: list[int] = []
    before = {n: signal.signal(n, lambda number, _: held.append(number)) for n in REQUESTS_TO_STOP}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
