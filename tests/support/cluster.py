"""Real hangwatch processes and real jobs, all of which end with the test."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

JOBS = Path(__file__).parents[1] / "jobs"
SECRET = "hunter2-correct-horse"


def wait_for(condition, timeout_s=45):
    """The first true result."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true within {timeout_s} s"
        time.sleep(0.1)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def marked(job, mark):
    lines = enumerate((JOBS / job).read_text().splitlines(), 1)
    return [number for number, text in lines if text.endswith(f"# mark: {mark}")]


def verdict(incident):
    return incident["kind"], incident["cause"], [c["rank"] for c in incident["culprits"]]


def torchrun(fault, *options, ranks=3):
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", *options),
        *(JOBS / "ddp.py", fault),
    ]


class Process(subprocess.Popen):
    log_path = None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")


class Lockstep:
    """Steers tests/jobs/lockstep.py."""

    def __init__(self, folder, world_size):
        folder.mkdir()
        self.folder = folder
        self.command = [sys.executable, JOBS / "lockstep.py", folder, world_size]
        self.process = None

    def order(self, rank, text):
        (self.folder / f"{rank}.order").write_text(text)

    def pid(self, rank):
        path = self.folder / f"{rank}.pid"
        return int(wait_for(lambda: path.exists() and path.read_text()))


class Cluster:
    def __init__(self, folder):
        self.folder, self.state_dir = folder, folder / "state"
        self.address = f"127.0.0.1:{free_port()}"
        self.prefix = []
        """Put before every command, to enter a namespace."""
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("HANGWATCH_")} | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HANGWATCH_STATE_DIR": str(self.state_dir),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "API_TOKEN": SECRET,
            "TEST_FOLDER": str(folder),
        }
        self.processes = []
        self._serials = itertools.count()

    def start(self, *command, env=None, **options):
        path = self.folder / f"{next(self._serials)}.log"
        with path.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = Process(
                [*self.prefix, *map(str, command)],
                env=self.env | (env or {}),
                cwd=self.folder,
                start_new_session=True,
                **streams | options,
            )
        process.log_path = path
        self.processes.append(process)
        return process

    def run(self, *command, env=None, **options):
        return subprocess.run(
            [*self.prefix, *map(str, command)],
            env=self.env | (env or {}),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=90,
            **options,
        )

    def coordinator(self, *options):
        process = self.start("hangwatch-coordinator", "--listen", self.address, *options)
        wait_for(lambda: "with state in" in process.log)
        return process

    def agent(self, pid, *options, **settings):
        command = ["hangwatch-agent", "--coordinator", self.address, "--pid", pid, *options]
        return self.start(*command, **settings)

    def lockstep(self, world_size=3, under=()):
        job = Lockstep(self.folder / f"job{next(self._serials)}", world_size)
        job.process = self.start(*under, *job.command)
        return job

    def jobs(self):
        answer = self.run("hangwatch", "status", "--json").stdout
        return json.loads(answer)["jobs"] if answer else []

    def incidents(self):
        return json.loads(self.run("hangwatch", "incidents", "--json").stdout)["incidents"]

    def job_in(self, state):
        return wait_for(lambda: next((job for job in self.jobs() if job["state"] == state), None))

    def training(self, past_step=0, jobs=1):
        """Wait until every rank of every job has been seen beyond a step."""

        def is_training(job):
            steps = [rank["step"] or 0 for rank in job["ranks"]]
            whole = job["state"] == "running" and len(steps) == job["world_size"]
            return whole and min(steps) > past_step

        def look():
            found = [job for job in self.jobs() if is_training(job)]
            return found if len(found) == jobs else None

        return wait_for(look)[0]

    def incident(self, *, closed=False):
        """Wait for the one and only incident."""

        def look():
            found = self.incidents()
            assert len(found) <= 1, [verdict(incident) for incident in found]
            return found and (found[0]["closed_at"] or not closed) and found[0]

        return wait_for(look, 90)

    def close(self):
        """Orphans too, which are known by the environment that we gave them."""
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("TEST_FOLDER") == str(self.folder):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for process in self.processes:
            process.kill()
            process.wait()
            print(f"--- {process.args}\n{process.log[-4000:]}")
