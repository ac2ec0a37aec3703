"""The time to report a deadlock in a huge simulated job, as if the engine had a core to itself.

The engine is real, and there is no gRPC. Its clock advances by the CPU time that it takes, and
skips the time in which it would be idle. So other work on the machine hardly changes the result.
"""

import argparse
import gc
import heapq
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import measuring
from benchmarks.load_generator import RECORDS_S
from tests.support.heartbeats import RANKS_PER_NODE, DrivenCoordinator, SimulatedJob

from hangwatch_agent.transport.heartbeat_timer import next_heartbeat_s
from hangwatch_coordinator.tracking.engine import TICK_S
from hangwatch_proto import watch_pb2 as pb

_START, _PATIENCE_S = 1000.0, 120.0


class Simulation:
    """One engine and the agents of one job, on one clock."""

    def __init__(self, job: SimulatedJob, folder: Path) -> None:
        self.now = self._tick_at = _START
        self.cpu_s: Counter[str] = Counter()
        self.culprits: list[int] = []
        self.engine = DrivenCoordinator(folder, _START).engine
        self.engine.publisher.publish = self._publish
        self._agents, self._commands = job.agents(timed=True), []
        numbers = range(len(self._agents))
        self._streams = [self.engine.connect(partial(self._command, n)) for n in numbers]
        self._commands.clear()
        for stream in self._streams:
            stream.interval_s = self.engine.interval_s
        self._due_at = [_START + self.engine.interval_s * n / len(numbers) for n in numbers]
        self._sent_at = [_START for _ in numbers]
        self._queue = [(at, n, False) for n, at in enumerate(self._due_at)]
        """When an agent reports, and whether it does so out of turn."""

    def run_until(self, end: float) -> None:
        while self.now < end and not self.culprits:
            if self.now >= self._tick_at:
                self._work("reviews", partial(self.engine.tick, self.now))
                self._tick_at = self.now + TICK_S
            elif self._queue[0][0] > self.now:
                self.now = min(self._tick_at, self._queue[0][0])
            else:
                at, number, is_news = heapq.heappop(self._queue)
                if is_news or at == self._due_at[number]:
                    self._report(number, max(at, self._sent_at[number]), was_due=not is_news)

    def _report(self, number: int, at: float, *, was_due: bool) -> None:
        data, stream = self._agents[number].heartbeat(at).SerializeToString(), self._streams[number]
        self._sent_at[number] = at
        self._plan(number, was_due=was_due)
        self._work(
            "heartbeats",
            lambda: self.engine.receive(stream, pb.Heartbeat.FromString(data), self.now),
        )

    def _plan(self, number: int, *, was_due: bool) -> None:
        wait_s = next_heartbeat_s(self._streams[number].interval_s, was_due=was_due)
        self._due_at[number] = self._sent_at[number] + wait_s
        heapq.heappush(self._queue, (self._due_at[number], number, False))

    def _work(self, name: str, action: Callable[[], None]) -> None:
        began = time.thread_time()
        action()
        took_s = time.thread_time() - began
        self.now += took_s
        self.cpu_s[name] += took_s
        for number, command in self._commands:
            if self._agents[number].obey(command):
                heapq.heappush(self._queue, (self.now + RECORDS_S, number, True))
            elif command.needs_no_heartbeat:
                self._plan(number, was_due=False)
            elif command.heartbeat_interval_s:
                heapq.heappush(self._queue, (self.now, number, True))
        self._commands.clear()

    def _command(self, number: int, command: pb.Command) -> None:
        self._commands.append((number, command))

    def _publish(self, change: str, document: dict, evidence: object = None) -> None:
        if document["origin"]:  # Only the records give one.
            self.culprits = [each["rank"] for each in document["culprits"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=8192)
    world_size = parser.parse_args().streams * RANKS_PER_NODE
    measuring.describe_machine()
    gc.disable()  # As in hangwatch-coordinator.
    random.seed(1)
    job = SimulatedJob("train.py", world_size, 1.0, workers=4, probe=True)
    with tempfile.TemporaryDirectory() as folder:
        simulation = Simulation(job, Path(folder))
        simulation.run_until(_START + 1.5 * simulation.engine.interval_s)
        stopped_at, culprit = simulation.now, world_size * 2 // 3
        job.deadlock(stopped_at, culprit)
        simulation.cpu_s.clear()
        simulation.run_until(stopped_at + _PATIENCE_S)
    if simulation.culprits != [culprit]:
        raise SystemExit(f"the records should have shown rank {culprit} to be at fault")
    used = " and ".join(f"{seconds:.1f} s on {name}" for name, seconds in simulation.cpu_s.items())
    print(
        f"{world_size} simulated ranks: rightly blamed after "
        f"{simulation.now - stopped_at:.1f} s, with {used}"
    )


if __name__ == "__main__":
    main()
