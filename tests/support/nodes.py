"""The agent's real trackers on tiny real ranks, with rounds run by the test."""

import contextlib
import itertools
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from hangwatch_agent.tracking.collectors import Collectors, Settings
from hangwatch_agent.tracking.node import Node
from hangwatch_agent.transport.heartbeat import HeartbeatBuilder
from support.programs import running, until

ASLEEP = "import threading; print('ready'); threading.Event().wait()"

_ports = itertools.count(20000)


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    name = f"python{version}"
    for program in filter(None, [*pyenv.glob(f"versions/*/bin/{name}"), shutil.which(name)]):
        if not subprocess.run([program, "-c", "import ctypes"], capture_output=True).returncode:
            return program
    pytest.skip(f"no {name} on PATH or under {pyenv}")


def rank_environment(rank=0, world_size=1, port=None):
    numbers = {"RANK": rank, "WORLD_SIZE": world_size, "MASTER_PORT": port or next(_ports)}
    return os.environ | {name: str(value) for name, value in numbers.items()}


class WatchedNode(contextlib.ExitStack):
    """A node whose jobs are this process's children. They end when it closes."""

    def __init__(self, folder, **settings):
        super().__init__()
        self.folder, self._serials = folder, itertools.count(1)
        self.collectors = Collectors(Settings("node", os.getpid(), **settings), lambda: None)
        self.callback(self.collectors.gpus.close)
        self.node, self._builder = Node(self.collectors), HeartbeatBuilder()
        self.heartbeat, self.stacks = None, {}

    def start(self, source, **options):
        script = self.folder / f"program{next(self._serials)}.py"
        return self.enter_context(running(script, source, **{"env": rank_environment()} | options))

    def start_job(self, *sources):
        port = next(_ports)
        return [
            self.start(source, env=rank_environment(rank, len(sources), port))
            for rank, source in enumerate(sources)
        ]

    def round(self):
        time.sleep(0.1)  # Rates need some time between two readings.
        self.node.take_news()
        self.node.observe(time.monotonic())
        self.finish_dumps(0.5)
        self.node.take_news()
        self.heartbeat = self._builder.build(self.node, next(self._serials))
        self.stacks |= {stack.id: stack for stack in self.heartbeat.stacks}

    def finish_dumps(self, timeout_s):
        """Take the dumps that the budget allows, or as many as there is time for."""
        sampler, deadline = self.collectors.sampler, time.monotonic() + timeout_s
        sampler.work()
        while sampler.is_dumping and time.monotonic() < deadline:
            time.sleep(0.005)
            sampler.work()

    def until(self, condition, timeout_s=20):
        return until(lambda: self.round() or condition(), timeout_s)

    def job(self, process):
        jobs = (j for j in self.node.jobs for r in j.ranks.values() if r.pid == process.pid)
        return next(jobs, None)

    def tracker(self, process):
        return next((rank for rank in self.node.living() if rank.pid == process.pid), None)

    def sent(self, process):
        """The rank as the last heartbeat has it."""
        ranks = (rank for part in self.heartbeat.parts for rank in part.ranks)
        return next((rank for rank in ranks if rank.process.pid == process.pid), None)

    def still_s(self, process):
        """For how long the last heartbeat says that its main thread has been in one place."""
        main = (rank := self.sent(process)) and rank.process.threads[0]
        return main.confirmed_at - main.place_since if main and main.stack else 0
