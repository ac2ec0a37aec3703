"""Runs the gauntlet's gloo scenarios without hangwatch, and saves their Flight Recorder dumps.

usage: capture_dumps.py FOLDER [NAME_PREFIX...]
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "gauntlet"))

from scenario import SCENARIOS, Failed, Scenario  # noqa: E402
from trial import Trial  # noqa: E402

PREFIXES = ("deadlock_", "origin_")
FORMS = ("pickle", "json")
_DUMPING_S = 20


class DumpingTrial(Trial):
    """A trial whose ranks load site/sitecustomize.py."""

    def spawn(self, name, command, **env):
        if "PYTHONPATH" in env:
            env["PYTHONPATH"] += f"{os.pathsep}{HERE / 'site'}"
        return super().spawn(name, command, **env)


def capture(scenario, folder):
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        for form in FORMS:
            (scratch / form).mkdir()
        trial = DumpingTrial(scenario, scratch, cleanup)
        trial.start_job()
        trial.wait_for_fault()
        deadline = time.monotonic() + _DUMPING_S
        while len(os.listdir(scratch / "pickle")) < scenario.ranks:
            if time.monotonic() > deadline:
                raise Failed("not every rank saved a dump")
            time.sleep(0.1)
        for form in FORMS:
            shutil.copytree(scratch / form, folder / form, dirs_exist_ok=True)


def main(folder, *prefixes):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or a hung job would stay behind.
    for path in sorted(SCENARIOS.glob("*.py")):
        scenario, start = Scenario.read(path), time.monotonic()
        if path.name.startswith(prefixes or PREFIXES) and scenario.kind != "none":
            try:
                capture(scenario, Path(folder, path.stem))
                print(f"{path.stem}: {time.monotonic() - start:.0f} s", flush=True)
            except Failed as error:
                print(f"{path.stem}: {error}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
