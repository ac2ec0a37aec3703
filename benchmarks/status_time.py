"""`hangwatch status` as a whole process, on one job of 8 simulated ranks."""

import argparse
import subprocess
import sys

from benchmarks import measuring


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21)
    options = parser.parse_args()
    measuring.describe_machine()
    command = [sys.executable, "-m", "benchmarks.load_generator", "8", "0"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with measuring.coordinator() as served, measuring.started(command, served.variables, **pipes):
        measuring.wait_for("the job", lambda: "RUNNING" in served.hangwatch("status")[1])
        times = [served.hangwatch("status")[0] for _ in range(options.runs)]
    print(f"status in {measuring.spread(times, '.3f')} s")


if __name__ == "__main__":
    main()
