"""Training speed in paired runs: unwatched, watched, and watched with the probe."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import measuring
from benchmarks.measuring import program, spread, started

_WATCHERS = {
    "unwatched": [],
    "watched": [program("hangwatch"), "run", "--no-probe", "--"],
    "with the probe": [program("hangwatch"), "run", "--"],
}


def train(
    watcher: list[str], ranks: int, seconds: float, *, pause: bool = False
) -> dict[str, float]:
    script = str(Path(__file__).with_name("training_job.py"))
    command = [*watcher, sys.executable, script, "--ranks", str(ranks), "--seconds", str(seconds)]
    with contextlib.ExitStack() as stack:
        variables = {"HANGWATCH_STATE_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
        job = stack.enter_context(started(command, variables, stdout=subprocess.PIPE))
        assert job.stdout is not None
        pid = json.loads(job.stdout.readline())["pid"]
        if pause:
            subprocess.run([program("py-spy"), "dump", "--pid", str(pid)], capture_output=True)
        figures: dict[str, float] = json.loads(job.stdout.readline())
        job.wait()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    measuring.describe_machine()
    control = train([], options.ranks, 1, pause=True)
    print(f"control, one ordinary py-spy dump: {control['pauses']} pauses seen")
    names = list(_WATCHERS)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for _ in range(options.rounds):
        for name in names:
            runs[name].append(train(_WATCHERS[name], options.ranks, options.seconds))
        names.append(names.pop(0))  # So that a drift of the machine favours none.
    for name, results in runs.items():
        speeds = [run["steps_per_s"] for run in results]
        ratios = [
            s / pair["steps_per_s"] for s, pair in zip(speeds, runs["unwatched"], strict=True)
        ]
        print(
            f"{name}: {spread(speeds, '.1f')} steps/s, ratio {spread(ratios, '.3f')}, "
            f"longest step {max(run['longest_step_s'] for run in results) * 1000:.0f} ms, "
            f"{sum(run['pauses'] for run in results)} pauses"
        )


if __name__ == "__main__":
    main()
