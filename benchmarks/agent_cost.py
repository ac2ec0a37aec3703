"""What an agent and its children cost on healthy torch ranks, with simulated GPUs."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from benchmarks import measuring
from benchmarks.measuring import MB, cpu_s, peak_rss_mb, program, started
from tests.support import simulated_nvml


def dump_everything(pids: list[int], seconds: int) -> tuple[float, float]:
    """The share of a core that a dump of each rank each second takes, and py-spy's peak RSS."""
    command = [program("py-spy"), "dump", "--json", "--nonblocking", "--locals", "--pid"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    peak_mb = 0.0
    for _ in range(seconds):
        began = time.monotonic()
        for pid in pids:
            with subprocess.Popen(
                [*command, str(pid)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            ) as dump:
                while dump.poll() is None:
                    peak_mb = max(peak_mb, peak_rss_mb(dump.pid))
                    time.sleep(0.001)
        time.sleep(max(0.0, began + 1 - time.monotonic()))
    return (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / seconds, peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--settle", type=float, default=30, help="seconds counted as start-up")
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    measuring.describe_machine()
    script = str(Path(__file__).with_name("training_job.py"))
    training = [sys.executable, script, "--ranks", str(options.ranks), "--idle", "0.2"]
    with (
        tempfile.TemporaryDirectory() as folder,
        measuring.coordinator() as served,
        started(training, {}, stdout=subprocess.PIPE) as job,
    ):
        assert job.stdout is not None
        job.stdout.readline()
        pids = [rank.pid for rank in psutil.Process(job.pid).children()]
        nvml = simulated_nvml.SimulatedNvml(
            simulated_nvml.build(Path(folder)), Path(folder, "readings"), len(pids)
        )
        for gpu, pid in enumerate(pids):
            nvml.set(gpu, processes=(pid, 30 << 30), **simulated_nvml.COMPUTING)
        command = [program("hangwatch-agent"), "--pid", str(job.pid)]
        with started(command, served.variables | nvml.environment) as agent:
            time.sleep(options.settle)
            process = psutil.Process(agent.pid)
            (reader,) = [c for c in process.children() if c.name().startswith("python")]
            settled_s, own_s = cpu_s(agent.pid), sum(process.cpu_times()[:2])
            reader_s = cpu_s(reader.pid)
            time.sleep(options.seconds)
            share = (cpu_s(agent.pid) - settled_s) / options.seconds
            own_share = (sum(process.cpu_times()[:2]) - own_s) / options.seconds
            reader_share = (cpu_s(reader.pid) - reader_s) / options.seconds
            own_mb, reader_mb = (member.memory_info().rss / MB for member in (process, reader))
            (watched,) = json.loads(served.hangwatch("status", "--json")[1])["jobs"]
        naive_share, dump_mb = dump_everything(pids, max(1, options.seconds // 10))
    seen = sum(bool(rank["file"] and rank["gpus"]) for rank in watched["ranks"])
    print(f"job: {watched['state']}, {seen} of {len(pids)} ranks with a stack and a simulated GPU")
    print(f"start-up: {settled_s:.2f} s of CPU in the first {options.settle:g} s")
    print(
        f"agent and children: {share:.2%} of a core (agent {own_share:.2%}, NVML reader "
        f"{reader_share:.2%}, py-spy {share - own_share - reader_share:.2%})"
    )
    print(
        f"RSS: {own_mb + reader_mb:.0f} MB (agent {own_mb:.0f}, NVML reader {reader_mb:.0f}), "
        f"and {dump_mb:.0f} MB more while a py-spy runs"
    )
    print(f"py-spy dump of every rank each second: {naive_share:.1%} of a core")


if __name__ == "__main__":
    main()
