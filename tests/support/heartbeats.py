"""Simulated agents, and a coordinator whose clock the caller turns.

The heartbeats have the shape that a real agent gives those of a GPU job: one thread for each rank
while it works, and every thread and DataLoader worker once it stands still.
"""

from functools import cache

from hangwatch_coordinator.incidents.adoption import UnownedIncidents
from hangwatch_coordinator.incidents.publisher import Publisher
from hangwatch_coordinator.incidents.store import KEPT_INCIDENTS, Store
from hangwatch_coordinator.tracking.engine import Engine
from hangwatch_coordinator.tracking.policy import Policy
from hangwatch_proto import stacks_pb2, timing_pb2
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.facts_message import facts_message
from hangwatch_proto.frames.statements import read_lines

RANKS_PER_NODE = 8
DEPTH = 60
FAULT = ("/srv/llm/model.py", 47)
"""Where the culprit of a simulated deadlock is."""

_BARRIER, _BACKWARD, _IDLE_THREAD, _WORKER, _FIRST_HEALTHY = range(1, 6)
_HEALTHY_PLACES = 200
_NOTICED_S = 2.0
"""An agent needs the rest of one round, and a whole quiet one, to see that a rank has stopped."""
_NOTICED_WITH_PROBE_S = 1.0
_STEP_S = 0.5
_CALLS, _SIZES = 2000, 12
_SITE = "/opt/venv/lib/python3.11/site-packages"


def frame_message(file, line, function, *source):
    """A frame as an agent sends it. `source` is the headers around its line, and then that line."""
    lines = tuple(enumerate(source, line + 1 - len(source)))
    return stacks_pb2.Frame(
        file=file,
        line=line,
        function=function,
        source=[stacks_pb2.SourceLine(line=number, text=text) for number, text in lines],
        facts=facts_message(read_lines(lines)._replace(knows_function=bool(lines))),
    )


@cache
def _stack(number):
    if number == _BARRIER:
        inner = [
            frame_message(f"{_SITE}/torch/distributed/distributed_c10d.py", 5356, "barrier"),
            frame_message(*FAULT, "training_step", "if loss > self.worst:", "    dist.barrier()"),
        ]
    elif number == _BACKWARD:
        inner = [frame_message(f"{_SITE}/torch/autograd/graph.py", 865, "_engine_run_backward")]
    elif number == _IDLE_THREAD:
        names = ("wait", "run", "_bootstrap_inner", "_bootstrap")
        threading = "/usr/lib/python3.11/threading.py"
        return stacks_pb2.Stack(
            id=number, frames=[frame_message(threading, 327, name) for name in names]
        )
    elif number == _WORKER:
        inner = [
            frame_message("/usr/lib/python3.11/multiprocessing/queues.py", 113, "get"),
            frame_message(f"{_SITE}/torch/utils/data/_utils/worker.py", 315, "_worker_loop"),
            frame_message("/usr/lib/python3.11/multiprocessing/process.py", 314, "_bootstrap"),
        ]
    else:
        inner = [frame_message("/srv/llm/layers.py", number, "forward", "x = self.attention(x)")]
    outer = [
        frame_message("/srv/llm/train.py", 61, "fit", "trainer.fit(model, loader)"),
        frame_message("/srv/llm/train.py", 88, "<module>", "fit()"),
    ]
    between = [
        frame_message(f"{_SITE}/lightning/pytorch/loops/loop_{n}.py", 100 + n, f"advance_{n}")
        for n in range(DEPTH - len(inner) - len(outer))
    ]
    return stacks_pb2.Stack(id=number, frames=[*inner, *between, *outer])


@cache
def _calls(is_culprit):
    """By turns in the node's group and with all ranks, in a dozen sizes. The last is unfinished."""
    kinds = [
        pb.CallKind(group=group, operation=name, elements=1 << size, dtype="float", site=_BACKWARD)
        for size in range(_SIZES)
        for group, name in ((1, "all_gather"), (0, "all_reduce"))
    ]
    calls = [position % len(kinds) for position in range(_CALLS)]
    if is_culprit:
        calls[-1] = len(kinds)
        kinds.append(pb.CallKind(operation="barrier", site=_BARRIER))
    return pb.Record(kinds=kinds, calls=calls, sequences=[50_000 + n // 2 for n in range(_CALLS)])


def _timings(part, numbers):
    """All ranks wait about alike."""
    gpu = timing_pb2.GpuUse(busy=0.98, clock_mhz=1980, power_limit_watts=400)
    errors = {"wait_error": 0.03, "work_error": 0.03}
    times = [
        timing_pb2.RankTime(rank=n, span_s=30, waiting=0.3 + n % 97 / 5000, gpu=gpu, **errors)
        for n in numbers
    ]
    return [timing_pb2.PartTiming(part=part, times=times)]


class SimulatedJob:
    """It trains until it is told otherwise. All times are on the caller's clock."""

    def __init__(self, name, world_size, started_at, *, workers=0, probe=False):
        self.name, self.world_size, self.has_probe = name, world_size, probe
        self._started_at, self._workers = started_at, workers
        self._noticed_s = _NOTICED_WITH_PROBE_S if probe else _NOTICED_S
        self._stuck_at = self._ended_at = float("inf")
        self._culprit, self._exit_code = None, 0
        self._templates, self._templates_at = {}, None

    def deadlock(self, at, culprit):
        self._stuck_at, self._culprit = at, culprit

    def end(self, at, *, culprit=None, code=0):
        """With a culprit, that rank exits with `code`, and the launcher stops the others."""
        self._ended_at, self._culprit, self._exit_code = at, culprit, code

    def agents(self, **options):
        return [
            SimulatedAgent(
                self, range(first, min(first + RANKS_PER_NODE, self.world_size)), **options
            )
            for first in range(0, self.world_size, RANKS_PER_NODE)
        ]

    def is_culprit(self, number):
        return number == self._culprit

    def is_stuck(self, now):
        return now >= self._stuck_at + self._noticed_s

    def template(self, number, now, skew_s):
        """Ranks are in lockstep, so one message serves all that report within 50 ms."""
        moment = int(now * 20) / 20
        if moment != self._templates_at:
            self._templates, self._templates_at = {}, moment
        key = self.is_culprit(number), skew_s
        if key not in self._templates:
            self._templates[key] = self._rank(moment, *key)
        return self._templates[key]

    def _rank(self, now, is_culprit, skew_s):
        is_stuck, seen = self.is_stuck(now), now + skew_s
        started = self._started_at + skew_s
        worked = self._stuck_at + self._noticed_s / 2 + skew_s if is_stuck else seen
        frozen = min(self._stuck_at + self._noticed_s + skew_s, seen)
        spins = is_stuck and not is_culprit
        rank = pb.Rank(observed_at=seen, started_at=started, healthy_samples=6)
        rank.visits = 3 * spins
        rank.workers, rank.workers_bytes = self._workers, self._workers << 28
        process = rank.process
        process.pid, process.parent_pid, process.name = 4000, 3999, "pt_main_thread"
        process.started_at, process.busy_at = started, seen if spins else worked
        process.rss_bytes, process.own_bytes = 9 << 30, 8 << 30
        step = int((min(now, self._stuck_at) - self._started_at) / _STEP_S)
        for name, value in (("global_step", step), ("batch_idx", step % 999), ("epoch", 0)):
            process.counters.add(
                function="fit", name=name, value=value, changed_at=worked, rose=value > 0
            )
        still = {"confirmed_at": seen, "frozen_since": frozen, "place_since": frozen}
        process.threads.add(
            id=4000,
            name="MainThread",
            stack=(_BARRIER if is_culprit else _BACKWARD) if is_stuck else 0,
            state="S" if is_stuck and is_culprit else "R",
            ran_at=process.busy_at,
            busy_at=process.busy_at,
            slept_at=seen if is_culprit else worked,
            **still,
        )
        gpu = rank.gpus.add(uuid="GPU-5c1d7a52-83f0-4be6-9d11-0a7e64c3b928", active_at=worked)
        gpu.picture_since, gpu.power_limit_watts = frozen if is_stuck else started, 400
        gpu.memory_used_bytes, gpu.memory_total_bytes = 70 << 30, 80 << 30
        gpu.picture, gpu.utilization_percent, gpu.memory_utilization_percent, gpu.power_watts = (
            (pb.Gpu.SPINNING, 100, 0, 86)
            if spins
            else (pb.Gpu.IDLE, 0, 0, 68)
            if is_stuck
            else (pb.Gpu.COMPUTING, 98, 45, 330)
        )
        if self.has_probe:
            rank.has_probe, counts = True, rank.call_counts
            counts.issued = _CALLS + step
            counts.finished = counts.issued - (now >= self._stuck_at)
            counts.read_at, counts.changed_at = seen, min(seen, self._stuck_at + skew_s)
        if is_stuck:
            self._add_bystanders(rank, {"state": "S", "ran_at": worked, "slept_at": seen, **still})
        if now >= self._ended_at:
            rank.exit.pid, rank.exit.oom, rank.exit.alone = 4000, pb.Exit.NO, True
            is_stopped = self._exit_code and not is_culprit
            rank.exit.code = -15 if is_stopped else self._exit_code
            rank.exit.at = self._ended_at + skew_s - 0.2 * is_culprit
        return rank

    def _add_bystanders(self, rank, asleep):
        idle = {"stack": _IDLE_THREAD, "system_call": "futex", **asleep}
        for n in range(1, 3):
            rank.process.threads.add(id=4000 + n, name=f"Thread-{n}", **idle)
        for pid in range(5000, 5000 + 2 * self._workers, 2):
            worker = rank.children.add(pid=pid, parent_pid=4000, name="pt_data_worker")
            worker.started_at, worker.rss_bytes, worker.own_bytes = (
                rank.started_at,
                8 << 30,
                1 << 28,
            )
            worker.threads.add(id=pid, stack=_WORKER, system_call="poll", **asleep)
            worker.threads.add(id=pid + 1, name="QueueFeederThread", **idle)


class SimulatedAgent:
    """One stream. It carries each stack once, and `skew_s` is how far its clock is ahead."""

    def __init__(self, job, numbers, *, skew_s=0.0, timed=False):
        self._timings = _timings(job.name, numbers) if timed else []
        self.job, self.numbers, self.skew_s = job, numbers, skew_s
        self.node = f"gpu-{numbers[0] // RANKS_PER_NODE:05}"
        self._sent, self._sequence = set(), 0
        self._places = [_FIRST_HEALTHY + number % _HEALTHY_PLACES for number in numbers]
        self._wanted_records, self._sent_records = set(), set()

    def obey(self, command):
        """Tells whether it now has records to send."""
        wanted = {n for request in command.records for n in request.ranks} - self._wanted_records
        self._wanted_records |= wanted
        return bool(wanted)

    def _add_records(self, heartbeat):
        groups = [
            pb.Group(name=name, members=members, backend="nccl", has_calls=True, on_stream=True)
            for name, members in (
                ("0", (0, self.job.world_size, 1)),
                (self.node, (self.numbers[0], len(self.numbers), 1)),
            )
        ]
        firsts = {}
        for number in sorted(self._wanted_records - self._sent_records):
            record = heartbeat.records.add(id=number + 1, groups=groups, unfinished=[_CALLS - 1])
            first = firsts.setdefault(self.job.is_culprit(number), record.id)
            if first != record.id:
                record.same_calls_as = first
            else:
                record.MergeFrom(_calls(self.job.is_culprit(number)))
        self._sent_records |= self._wanted_records

    def heartbeat(self, now):
        job = self.job
        self._sequence += 1
        heartbeat = pb.Heartbeat(node=self.node, clock=now + self.skew_s, sequence=self._sequence)
        part = heartbeat.parts.add(key=job.name, identity=job.name, name=job.name)
        part.world_size = job.world_size
        part.master_names.append("gpu-00000")
        part.memory.scope, part.memory.limit_bytes = "Slurm job", 1 << 40
        part.memory.used_bytes = 100 << 30
        # The node's routine dump finds one more rank at another line.
        turn = self._sequence % len(self._places)
        self._places[turn] = _FIRST_HEALTHY + (self._places[turn] * 31 + turn) % _HEALTHY_PLACES
        is_stuck = job.is_stuck(now)
        used = {_IDLE_THREAD, _WORKER} if is_stuck else set()
        for number, place in zip(self.numbers, self._places, strict=True):
            rank = part.ranks.add()
            rank.CopyFrom(job.template(number, now, self.skew_s))
            rank.rank, rank.uid = number, f"{job.name}/{number}"
            rank.record = number + 1 if number in self._wanted_records else 0
            main = rank.process.threads[0]
            main.stack = main.stack or place
            used.add(main.stack)
        if self._wanted_records != self._sent_records:
            self._add_records(heartbeat)
        heartbeat.timings.extend(self._timings)
        heartbeat.stacks.extend(map(_stack, sorted(used - self._sent)))
        self._sent |= used
        return heartbeat


class DrivenCoordinator:
    """The real engine, publisher and store, with no transport and no clock."""

    def __init__(self, state_dir, now, *, listeners=(), kept=KEPT_INCIDENTS, **engine_options):
        self.store = Store(state_dir, kept)
        self.publisher = Publisher(self.store, listeners)
        unowned = UnownedIncidents(self.store, state_dir)
        self.engine = Engine(Policy(), self.publisher, unowned, now, **engine_options)
        self._streams = {}

    def hear(self, agent, now):
        if agent not in self._streams:
            self._streams[agent] = self.engine.connect(lambda command: None)
        self.engine.receive(self._streams[agent], agent.heartbeat(now), now)

    def part_with(self, agent):
        self.engine.disconnect(self._streams.pop(agent))

    def incidents(self):
        self.publisher.drain(30)
        return self.store.listing().incidents
