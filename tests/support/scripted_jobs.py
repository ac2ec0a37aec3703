"""Plays a job to a `PaceMeter` from a script of where its ranks stand, sampled as the probe does.

A script yields stretches: the seconds, then one stack for all ranks or one for each. `STEP` counts
a step and its collective call.
"""

import random
from dataclasses import replace

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.pace.job_slowdown import find_job_slowdown
from hangwatch_coordinator.ingest.timing import ReportedTiming
from hangwatch_coordinator.model.evidence import NEVER, LoopCounter
from hangwatch_coordinator.model.records import CallCounts
from hangwatch_coordinator.model.terms import State
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.model.timing import GpuUse, RankTime, SampleBatch
from hangwatch_coordinator.tracking.pace.meter import PaceMeter
from support.evidence import NOW, PLAIN, gpu, job, judge, library, own, own_at, rank, stack

STEP = "step"
EPOCHS, BATCHES = (20, "for epoch in range(9):"), (21, "for batch in loader:")


def in_loop(line, text, *inner, under=(), loops=(EPOCHS, BATCHES)):
    """A stack at one line of the training loop, perhaps under further numbered headers."""
    return stack(*inner, own_at([*loops, *under, (line, text)], "main"))


def torch_frame(path, function):
    return library(f"torch/{path}", function)


MODEL = torch_frame("nn/modules/module.py", "_call_impl")
C10D_BARRIER = torch_frame("distributed/distributed_c10d.py", "barrier")
IMPORT = stack(own(3, "import torch", function="main"))
LOAD = in_loop(*BATCHES, torch_frame("utils/data/dataloader.py", "__next__"), loops=[EPOCHS])
FORWARD = in_loop(22, "loss = model(batch)", MODEL)
BACKWARD = in_loop(23, "loss.backward()", torch_frame("autograd/graph.py", "_engine_run_backward"))
ITEM = in_loop(24, "total += loss.item()")
REDUCE = in_loop(
    25, "dist.all_reduce(x)", torch_frame("distributed/distributed_c10d.py", "all_reduce")
)
WRITE = in_loop(26, "log.write(row)")
NOW_AND_THEN = [(30, "if step % 100 == 0:")]
EVALUATE = in_loop(
    31, "errand()", MODEL, own(61, "model(x)", "with torch.no_grad():", function="errand"),
    under=NOW_AND_THEN,
)  # fmt: skip
SAVE = in_loop(32, "torch.save(x)", torch_frame("serialization.py", "save"), under=NOW_AND_THEN)
BARRIER = in_loop(33, "dist.barrier()", C10D_BARRIER, under=NOW_AND_THEN)
UNKNOWN = in_loop(34, "chore()", own(70, "pack()", function="chore"), under=NOW_AND_THEN)


def steps(seconds, work_s=0.1, *extras):
    """Yield so many seconds of steps, each with its work and these further stretches."""
    for _ in range(round(seconds / (work_s + sum(each[0] for each in extras)))):
        yield from extras
        yield from ((0.4 * work_s, FORWARD), (0.6 * work_s, BACKWARD), STEP)


class ScriptedJob:
    """The meter of one job, and what it has found so far."""

    def __init__(self, *, ranks=2, on=None, first_step=0, makes_calls=True, seed=1):
        self.meter, self.age_s, self.findings = PaceMeter(NOW), 0.0, []
        self.thresholds = Thresholds()
        self.is_heard, self.change = True, lambda diagnosis: diagnosis
        """`change` may alter each diagnosis before the meter gets it."""
        self.gpu_busy = None
        """The share of the time for which each rank's GPU is busy, if that is read."""
        self.gpu_bytes = 0
        """The memory that each rank holds on its GPU."""
        self._on, self._makes_calls, self._chance = on, makes_calls, random.Random(seed)
        self._step, self._stepped_at, self._told_s = first_step, NEVER, 0.0
        self._sampled_s, self._next_s = [0.0] * ranks, [0.1] * ranks
        self._samples = [[] for _ in range(ranks)]

    def play(self, *scripts):
        for stretch in (each for script in scripts for each in script):
            if stretch == STEP:
                self._step, self._stepped_at = self._step + 1, NOW + self.age_s
                continue
            seconds, *stacks = stretch
            end_s = self.age_s + seconds
            while self.age_s < end_s:
                self.age_s = min(end_s, self._told_s + 3)
                self._sample(stacks)
                if self.age_s >= self._told_s + 3:
                    self._tell()
        return self

    def time_spent(self):
        self._tell()
        return self.meter.time_spent(round(self.age_s, 1))

    def _sample(self, stacks):
        for number, samples in enumerate(self._samples):
            where = stacks[min(number, len(stacks) - 1)]
            while (at_s := self._next_s[number]) <= self.age_s:
                if where is not None:
                    samples.append((at_s - self._sampled_s[number], where, meaning_of(where).wait))
                self._sampled_s[number] = at_s
                self._next_s[number] += self._chance.uniform(0.1, 0.4)

    def _tell(self):
        self._told_s, now = self.age_s, NOW + self.age_s
        batches = [SampleBatch(n, now, each) for n, each in enumerate(self._samples) if each]
        self._samples = [[] for _ in self._samples]
        if not self.is_heard:
            return
        read = range(len(self._samples)) if self.gpu_busy else ()
        times = [RankTime(number, gpu=GpuUse(self.gpu_busy)) for number in read]
        self.meter.take(ReportedTiming(times, [], batches), now)
        step = LoopCounter("main", "step", self._step, self._stepped_at, True, False, now)
        counts = CallCounts(now, self._stepped_at, issued=self._step * self._makes_calls)
        fields = {"process": {"counters": (step,)}, "call_counts": counts, "has_probe": True}
        fields["gpus"] = (gpu(self._on, 0, own_bytes=self.gpu_bytes),) if self._on else ()
        evidence = job(*(rank(PLAIN, 0, on=self._on, **fields) for _ in self._samples))
        diagnosis = replace(judge(evidence), now=now, state=State.RUNNING, findings=())
        self.meter.follow(self.change(diagnosis), 1)
        finding = find_job_slowdown(replace(evidence, timing=self.meter.timing), self.thresholds)
        last = self.findings[-1][1] if self.findings else None
        if (finding and finding.fall) != (last and last.fall):
            self.findings.append((self.age_s, finding))
