"""A model of a synchronous job's steps, sampled as agents do, and judged by the real engine."""

import random
from bisect import bisect_right
from collections import Counter
from typing import NamedTuple

from hangwatch_agent.stacks.time_use import add_up
from hangwatch_agent.tracking.ranks.timing import RankTiming
from hangwatch_proto import stacks_pb2, timing_pb2
from hangwatch_proto.frames.uses import Use
from support.heartbeats import DrivenCoordinator, SimulatedJob, frame_message

START = 1000.0
_FIRST_STACK = 4001
_PROBE_RATE, _REPORT_S, _REQUESTED_RATE = 5.5, 3, 40


class Loop(NamedTuple):
    """The code that a job is in."""

    function: str = "train"
    header: str = "for batch in batches:"
    counts_steps: bool = True
    waits_in: str = "all_reduce"
    makes_calls: bool = True

    def stacks(self):
        """Where a rank works, and where it waits."""

        def frame(line, text):
            return frame_message("/srv/train.py", line, self.function, self.header, text)

        c10d = "/venv/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
        call = stacks_pb2.Frame(file=c10d, line=1, function=self.waits_in)
        return [frame(7, "time.sleep(delay)")], [call, frame(9, "exchange()")]


class TimedJob:
    """`work(rank, seconds since the start, random)` gives a rank's work in one step.

    `loop(seconds since the start)` gives the Loop. Its step counter rises by `steps_per_s`, and
    without `counters` it is not seen. The `unmeasured` ranks are sampled only on request.
    """

    def __init__(
        self,
        folder,
        ranks,
        work,
        *,
        loop=lambda at: Loop(),
        counters=True,
        steps_per_s=2,
        seed=0,
        loading=(),
        unmeasured=(),
    ):
        self._unmeasured = unmeasured
        self._loading, self.sampled_workers = loading, set()
        self._steps_per_s, self.kernel_requests = steps_per_s, []
        self._loop, self._counters, self._stack_ids = loop, counters, {}
        self._steps, self._stepped_at, self._called_at = 0, START, START
        self.job, self.now, self.changes, self.requests = (
            SimulatedJob("j", ranks, START, probe=True),
            START,
            [],
            0,
        )
        self.coordinator = DrivenCoordinator(folder, START, listeners=[self._note])
        self._work, self._random = work, random.Random(seed)
        self._starts, self._works = [START], []
        self._timings, self._asked = [RankTiming() for _ in range(ranks)], []
        engine = self.coordinator.engine
        # Each node's clock is an hour further ahead.
        self._streams = {agent: engine.connect(self._obey) for agent in self.job.agents()}
        for hours, agent in enumerate(self._streams):
            agent.skew_s = 3600.0 * hours

    @property
    def monitor(self):
        return next(iter(self.coordinator.engine.monitors.values()))

    def run(self, seconds):
        """The changes to incidents so far, as (change, kind, culprits)."""
        for _ in range(seconds):
            self.now += 1
            loop = self._loop(self.now - START)
            if loop.counts_steps:
                self._steps, self._stepped_at = self._steps + self._steps_per_s, self.now
            self._called_at = self.now if loop.makes_calls else self._called_at
            for agent, stream in self._streams.items():
                heartbeat = agent.heartbeat(self.now)
                for rank in () if self.job.is_stuck(self.now) else heartbeat.parts[0].ranks:
                    self._amend(rank, agent.skew_s)
                self._add_timing(heartbeat, agent.numbers)
                self.coordinator.engine.receive(stream, heartbeat, self.now)
            self._asked = [each for each in self._asked if each[2] > self.now]
            self.coordinator.engine.tick(self.now)
            self.coordinator.publisher.drain(30)
        return self.changes

    def _amend(self, rank, skew_s):
        del rank.gpus[:], rank.process.counters[int(self._counters) :]
        rank.call_counts.changed_at = self._called_at + skew_s
        for counter in rank.process.counters:
            counter.value, counter.changed_at = int(self._steps), self._stepped_at + skew_s
            counter.read_at = self.now + skew_s

    def _note(self, event):
        if event.change != "refreshed":
            culprits = [culprit["rank"] for culprit in event.document["culprits"]]
            self.changes.append((event.change, event.document["kind"], culprits))

    def _obey(self, command):
        self.requests += bool(command.samples.ranks)
        self.sampled_workers.update(command.samples.with_worker)
        self.kernel_requests += [set(command.samples.with_kernel)] if command.samples.ranks else []
        until = self.now + command.samples.duration_s
        self._asked += [(rank, self.now, until) for rank in command.samples.ranks]

    def _add_timing(self, heartbeat, numbers):
        timing = heartbeat.timings.add(part=self.job.name)
        for number in numbers if self.now % _REPORT_S == 0 else ():
            count = int(_PROBE_RATE * _REPORT_S)
            samples = self._sample(number, self.now - _REPORT_S, self.now, count)
            self._timings[number].add_from_probe(samples, 1.0, 0.0, self.now)
            if number not in self._unmeasured and (use := self._timings[number].time_use(self.now)):
                timing.times.add(rank=number, **use._asdict())
        for number, since, until in self._asked:
            if number in numbers and until <= self.now:
                count = int(min(400, _REQUESTED_RATE * (until - since)))
                use = add_up(self._sample(number, since, until, count))
                samples = timing.samples.add(time=timing_pb2.RankTime(rank=number, **use._asdict()))
                loops = Counter(self._loop(at - START) for at in range(int(since), int(until)))
                for loop, seconds in loops.items():
                    self._add_stacks(heartbeat, samples, loop, seconds / loops.total())

    def _add_stacks(self, heartbeat, samples, loop, share):
        for is_wait, frames in zip((False, True), loop.stacks(), strict=True):
            ids, waiting = self._stack_ids, samples.time.waiting
            number = ids.setdefault((loop, is_wait), _FIRST_STACK + len(ids))
            heartbeat.stacks.add(id=number, frames=frames)
            part = waiting if is_wait else 1 - waiting
            samples.stacks.add(stack=number, share=share * part, is_wait=is_wait)

    def _sample(self, rank, since, until, count):
        while self._starts[-1] <= until:
            elapsed = self._starts[-1] - START
            works = [self._work(n, elapsed, self._random) for n in range(self.job.world_size)]
            self._works.append(works)
            self._starts.append(self._starts[-1] + max(works) * 1.02)
        samples, work = [], Use.LOADING if rank in self._loading else Use.WORK
        for at in sorted(self._random.uniform(since, until) for _ in range(count)):
            step = bisect_right(self._starts, at) - 1
            is_working = at - self._starts[step] < self._works[step][rank]
            samples.append(((until - since) / count, work if is_working else Use.COLLECTIVE))
        return samples
