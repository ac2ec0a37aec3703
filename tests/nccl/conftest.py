import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.paths import ROOT, TESTS

_IMPORTABLE = (ROOT / "benchmarks/gauntlet/kit", TESTS / "fakecuda")
"""Where the jobs find cudakit and show_gpus."""


@pytest.fixture
def on_fake_gpus(tmp_path):
    """Runs a command on three fake GPUs of its own, and returns its output if it succeeds."""
    node = str(tmp_path / "gpus")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, _IMPORTABLE)),
        "FAKECUDA_NODE": node,
        "FAKECUDA_GPUS": "3",
        "GAUNTLET_DIR": str(tmp_path),
        "HANGWATCH_STATE_DIR": str(tmp_path / "state"),
    }

    def run(*command):
        command = [TESTS / "fakecuda/run", *command]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    yield run
    # After a timeout, ranks would spin for ever. torchrun gives each a session of its own.
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("FAKECUDA_NODE") == node:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
