"""What an agent and its children cost on a node that is healthy, quiet or hung.

The ranks have workers and threads, and the first eight have a simulated GPU each. One agent
reports to a coordinator, and another holds its own. They watch at once, on an equally fast machine.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import psutil
from benchmarks import measuring
from benchmarks.measuring import MB, cpu_s, program, started
from tests.support import simulated_nvml
from tests.support.simulated_nvml import COMPUTING, IDLE, SPINNING, SimulatedNvml

from hangwatch_agent.probe.launch import probe_variables

_GPUS = 8
_PACES = {"healthy": "0.2", "quiet": "4", "hung": "hang", "deadlocked": "deadlock"}
_WARM_UP_S = 5.0
"""How long the agent sees the job healthy before any other state."""


def enter(state: str, pace: Path, nvml: SimulatedNvml, pids: list[int]) -> None:
    pace.with_suffix(".new").write_text(_PACES[state])
    pace.with_suffix(".new").replace(pace)
    for gpu, pid in enumerate(pids[:_GPUS]):
        readings = {"healthy": COMPUTING, "quiet": IDLE, "hung": SPINNING if gpu else IDLE}.get(
            state, SPINNING
        )
        nvml.set(gpu, processes=(pid, 30 << 30), **readings)


def measure(agents: dict[str, int], settle_s: float, seconds: float, *, is_start: bool) -> None:
    entered_s = {name: 0 if is_start else cpu_s(pid) for name, pid in agents.items()}
    time.sleep(settle_s)
    settled_s = {name: cpu_s(pid) for name, pid in agents.items()}
    time.sleep(seconds)
    for name, pid in agents.items():
        print(
            f"  {name}: {(cpu_s(pid) - settled_s[name]) / seconds:.2%} of a core, after "
            f"{settled_s[name] - entered_s[name]:.2f} s of CPU in the first {settle_s:g} s; "
            f"RSS {psutil.Process(pid).memory_info().rss / MB:.0f} MB",
            flush=True,
        )


def describe_job(served: measuring.Served) -> str:
    (job,) = json.loads(served.hangwatch("status", "--json")[1])["jobs"]
    seen = sum(bool(rank["file"]) for rank in job["ranks"])
    return f"{job['state']}, {seen} of {len(job['ranks'])} ranks with a stack"


def describe_incidents(served: measuring.Served, entered_at: float) -> str:
    incidents = json.loads(served.hangwatch("incidents", "--json")[1])["incidents"]
    delays_s = (
        datetime.fromisoformat(each["opened_at"].replace("Z", "+00:00")).timestamp() - entered_at
        for each in incidents
    )
    told = [f"{each['kind']} after {s:.1f} s" for each, s in zip(incidents, delays_s, strict=True)]
    return ", ".join(told) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--workers", type=int, default=8, help="of each rank")
    parser.add_argument("--threads", type=int, default=0, help="further ones of each rank")
    parser.add_argument("--probe", action="store_true")
    parser.add_argument("--compare-with", nargs="+", default=[], metavar="AGENT", help="programs")
    parser.add_argument("--stand-ins", action="store_true", help="light ranks without torch")
    parser.add_argument("--states", nargs="+", choices=_PACES, default=list(_PACES)[:3])
    parser.add_argument("--settle", type=float, default=20, help="seconds counted as the burst")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    measuring.describe_machine()
    with tempfile.TemporaryDirectory() as folder, measuring.coordinator() as served:
        pace = Path(folder, "pace")
        pace.write_text(_PACES["healthy"])
        training = [sys.executable, "-m", "benchmarks.paced_job", str(pace)]
        training += [
            f"--{name}={getattr(options, name)}" for name in ("ranks", "workers", "threads")
        ]
        training += ["--stand-ins"] * options.stand_ins
        variables = probe_variables(os.environ) if options.probe else {}
        with contextlib.ExitStack() as stack:
            job = stack.enter_context(started(training, variables, stdout=subprocess.PIPE))
            assert job.stdout is not None
            for _ in range(options.ranks):
                job.stdout.readline()
            pids = [rank.pid for rank in psutil.Process(job.pid).children()]
            library = simulated_nvml.build(Path(folder))
            nvml = SimulatedNvml(library, Path(folder, "readings"), min(len(pids), _GPUS))
            enter("healthy", pace, nvml, pids)
            apart = served.variables | nvml.environment
            embedded = {"HANGWATCH_STATE_DIR": folder} | nvml.environment
            ways = {
                "agent": (program("hangwatch-agent"), apart),
                "with a coordinator inside": (program("hangwatch-agent"), embedded),
                **{other: (other, embedded) for other in options.compare_with},
            }
            agents = {
                name: stack.enter_context(started([agent, "--pid", str(job.pid)], variables)).pid
                for name, (agent, variables) in ways.items()
            }
            time.sleep(0 if options.states[0] == "healthy" else _WARM_UP_S)
            for number, state in enumerate(options.states):
                enter(state, pace, nvml, pids)
                entered_at = time.time()
                print(f"{state}:")
                measure(agents, options.settle, options.seconds, is_start=number == 0)
                print(f"  the job is {describe_job(served)}", flush=True)
                print(f"  incidents: {describe_incidents(served, entered_at)}", flush=True)


if __name__ == "__main__":
    main()
