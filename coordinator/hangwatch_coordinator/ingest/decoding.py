"""Turns the parts of one heartbeat into evidence, and refuses those that break the limits.

This is most of a large coordinator's work. Repeated fields are sliced before they are walked,
because protobuf ends a walk with a costly exception. What there is one of for each rank is built
without keywords, which would cost a dictionary each time.
"""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hangwatch_coordinator.ingest.agent_clock import Times
from hangwatch_coordinator.ingest.records import fits_job
from hangwatch_coordinator.model import evidence as ev
from hangwatch_coordinator.model.memo import Memo
from hangwatch_coordinator.model.network import NetworkView, Route
from hangwatch_coordinator.model.records import CallCounts, Marks, Record
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb

_GPU_ACTIVITIES = {number: ev.GpuActivity[name] for name, number in pb.Gpu.Picture.items()}
_NO_READING = ev.GpuActivity.NO_READING  # Before Python 3.12, looking a member up is slow.
_OOM_VERDICTS = {number: ev.OomVerdict[name] for name, number in pb.Exit.OomVerdict.items()}
_TEXT = slice(limits.TEXT_CHARS)
_MOST_NAMES, _BLOCK = 1024, 1024


class HeartbeatRefused(Exception):
    """The heartbeat is not acceptable. The message goes back to the agent."""


def at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise HeartbeatRefused(f"{count} {what} is over the limit of {limit}")


def _items_in(processes: list[pb.Process]) -> int:
    """Return how many processes and threads these are, or refuse one with too few or too many."""
    items = 0
    for process in processes:
        threads = len(process.threads)
        if not 0 < threads <= limits.THREADS_PER_PROCESS:
            at_most(threads, limits.THREADS_PER_PROCESS, "threads in a process")
            raise HeartbeatRefused(f"process {process.pid} has no threads")
        items += 1 + threads
    return items


def _finite(value: float) -> float | None:
    return value if 0 <= value < 1e6 else None


@Memo
def _rank_numbers(block: int) -> tuple[int, ...]:
    """Return one block of rank numbers, for all heartbeats to share.

    Diagnosis and reports go over the numbers of all ranks many times. Made together, these lie side
    by side in memory. Decoded one by one, nearly each would miss the processor's cache.
    """
    return tuple(range(block * _BLOCK, (block + 1) * _BLOCK))


class _Names(dict[str, str]):
    """Maps a name to one copy of it, cut to length, which all heartbeats share.

    Ranks run one program, so they name the same threads, variables and system calls. A copy for
    each would be much of their evidence's memory, and diagnosis would wait for that to be fetched.
    """

    def __missing__(self, name: str) -> str:
        if len(self) >= _MOST_NAMES:
            self.clear()
        return self.setdefault(name[_TEXT], name[_TEXT])


_names = _Names()


class Children(Sequence[ev.Process]):
    """A rank's descendants, decoded on first use.

    In a hang they are most of a heartbeat, but those of a rank that waits for its peers are never
    looked at. They are kept as bytes, because a message would keep its whole heartbeat in memory.
    """

    __slots__ = ("_decoded", "_decoder", "_messages")

    def __init__(self, messages: list[pb.Process], decoder: "Decoder") -> None:
        self._messages, self._decoder = tuple(map(pb.Process.SerializeToString, messages)), decoder
        self._decoded: tuple[ev.Process, ...] | None = None

    @property
    def were_used(self) -> bool:
        return self._decoded is not None

    @property
    def _processes(self) -> tuple[ev.Process, ...]:
        if self._decoded is None:
            messages = map(pb.Process.FromString, self._messages)
            self._decoded = tuple(map(self._decoder.process, messages))
        return self._decoded

    def __len__(self) -> int:
        return len(self._processes)

    def __iter__(self) -> Iterator[ev.Process]:
        return iter(self._processes)

    def __getitem__(self, index: Any) -> Any:
        return self._processes[index]


class Decoder:
    """Decodes the messages of one heartbeat, and counts them against its limit."""

    def __init__(
        self, times: Times, stacks: Mapping[int, Stack], probe_records: Mapping[int, Record | str]
    ) -> None:
        """Take the stream's stacks and records. A dropped record is the reason for that."""
        self.records = 0
        self._times, self._stacks, self._probe_records = times, stacks, probe_records

    def count(self, records: int) -> None:
        """Add to the heartbeat's number of items, and refuse it once that is over the limit.

        Each other limit alone is generous, but multiplied they would allow minutes of work.
        """
        self.records += records
        if self.records > limits.RECORDS_PER_HEARTBEAT:
            raise HeartbeatRefused(
                f"it is over the limit of {limits.RECORDS_PER_HEARTBEAT} threads, frames and "
                "other records"
            )

    def node(self, message: pb.JobPart, name: str, now: float) -> tuple[ev.Node, list[ev.Rank]]:
        at_most(message.world_size, limits.WORLD_SIZE, "ranks in one job")
        at_most(len(message.master_names), 64, "names for a master")
        self.count(16)  # A part costs about that many.
        fabric_at = self._times[message.fabric_at]
        messages, world_size = message.ranks[:], message.world_size
        numbers = [each.rank for each in messages]
        if not numbers or max(numbers) >= world_size or len(set(numbers)) < len(numbers):
            raise HeartbeatRefused(f"{numbers[:16]} are not ranks of a job of {world_size}")
        ranks = [
            self._rank(each, number, name, fabric_at, world_size)
            for each, number in zip(messages, numbers, strict=True)
        ]
        launcher = message.launcher
        node = ev.Node(
            name,
            tuple([rank.rank for rank in ranks]),
            now,
            self._memory(message.memory),
            launcher_stack=self._stacks.get(launcher.stack),
            launcher_exit_code=launcher.exit_code if launcher.HasField("exit_code") else None,
            interrupted=launcher.interrupted,
            interrupted_at=self._times[launcher.interrupted_at],
            hangup_at=self._times[launcher.hangup_at],
            killed=message.killed,
            may_be_partial=message.may_be_partial,
            network=self._network(message.network) if message.HasField("network") else None,
        )
        return node, ranks

    def _rank(
        self, message: pb.Rank, number: int, node: str, fabric_at: float, world_size: int
    ) -> ev.Rank:
        times, process, family = self._times, message.process, message.children
        at_most(len(family), limits.CHILDREN_PER_RANK, "children of a rank")
        children = family[:]
        items = _items_in([process, *children])
        rank = ev.Rank(
            _rank_numbers[number // _BLOCK][number % _BLOCK],
            node,
            self.process(process),
            times[message.observed_at],
            message.uid[:64],
            Children(children, self) if children else (),
            tuple([self._gpu(gpu) for gpu in message.gpus[:64]]),
            times[message.collective_at],
            fabric_at,
            message.workers,
            message.workers_bytes,
            message.healthy_samples,
            message.visits,
        )
        rank.gpu_error = message.gpu_error[_TEXT]
        rank.native_stack = self._stacks.get(message.native_stack)
        if message.HasField("exit"):
            rank.exit = self._exit(message.exit)
        if child_exits := message.child_exits:
            rank.child_exits = tuple(map(self._exit, child_exits[:64]))
        if message.HasField("failure"):
            rank.failure = self._failure(message.failure)
            if message.failure.HasField("cause"):
                rank.failure.cause = self._failure(message.failure.cause)
        if message.has_probe or message.record:
            self._add_probe_facts(rank, message, world_size)
        self.count(1 + items + len(rank.process.counters) + len(rank.gpus) + len(rank.child_exits))
        return rank

    def _failure(self, message: pb.Failure) -> ev.Failure:
        text, number = message.text[_TEXT], message.error_number
        if number in errno.errorcode and ":" not in text:  # Its agent sends no text.
            text += f": [Errno {number}] {os.strerror(number)}"
        return ev.Failure(
            text,
            self._times[message.at],
            self._stacks.get(message.stack),
            message.uncaught,
            raised_in=message.raised_in[_TEXT],
            is_passed_on=message.is_passed_on,
            raised_by=tuple(message.raised_by[: limits.RAISING_RANKS]),
        )

    def _add_probe_facts(self, rank: ev.Rank, message: pb.Rank, world_size: int) -> None:
        times, counts = self._times, message.call_counts
        rank.has_probe, rank.record_error = message.has_probe, message.record_error[_TEXT]
        rank.calls_error = message.calls_error[_TEXT]
        if message.HasField("call_counts"):
            rank.call_counts = CallCounts(
                times[counts.read_at],
                times[counts.changed_at],
                _finite(counts.usual_pause_s) or 0.0,
                max(0, counts.issued - counts.finished),
                counts.issued,
                _finite(counts.timeout_s) or 0.0,
                counts.trains_unwrapped,
            )
        if message.HasField("marks"):
            rank.marks = self._marks(message.marks)
        if isinstance(running := self._probe_records.get(message.running_record), Record):
            rank.running_record = running
        record = self._probe_records.get(message.record)
        if isinstance(record, Record):
            self.count(len(record.groups))
            if not fits_job(record, world_size):
                record = "its groups have ranks that the job lacks"
        if isinstance(record, str):
            rank.record_error = record
        else:
            rank.record = record

    def _marks(self, message: pb.Marks) -> Marks | None:
        count, steps = len(message.keys), message.steps
        if not 0 < count == len(message.issued) == len(message.ages_ms):
            return None
        if max(count, len(steps)) > limits.MARKS_PER_RANK:
            return None
        named = {name[_TEXT]: steps[name] for name in steps}
        at, total = self._times[message.at], message.total
        return Marks(message.keys[:], message.issued[:], message.ages_ms[:], at, named, total)

    def process(self, message: pb.Process) -> ev.Process:
        times = self._times
        counters = [
            ev.LoopCounter(
                _names[c.function],
                _names[c.name],
                c.value,
                times[c.changed_at],
                c.rose,
                c.loop_variable,
                times[c.read_at],
            )
            for c in message.counters[:32]
        ]
        return ev.Process(
            message.pid,
            tuple([self._thread(thread) for thread in message.threads[:]]),
            tuple(counters),
            message.parent_pid,
            _names[message.name],
            times[message.started_at],
            message.rss_bytes,
            message.own_bytes,
            times[message.busy_at],
            times[message.native_busy_at],
            times[message.io_at],
            times[message.traffic_at],
            message.stack_error[_TEXT],
        )

    def _thread(self, message: pb.Thread) -> ev.Thread:
        times, awaits = self._times, message.awaits
        return ev.Thread(
            message.id,
            _names[message.name],
            self._stacks.get(message.stack),
            message.state[:1],
            _names[message.wait_channel],
            _names[message.system_call],
            message.target[_TEXT],
            times[message.ran_at],
            times[message.slept_at],
            times[message.busy_at],
            times[message.io_at],
            times[message.confirmed_at],
            times[message.frozen_since],
            times[message.place_since],
            tuple(awaits[: limits.THREADS_PER_PROCESS]) if awaits else (),
            message.peer if message.HasField("peer") else None,
        )

    def _gpu(self, message: pb.Gpu) -> ev.Gpu:
        # Asking whether a field is set costs more than reading it, and only a 0 leaves that open.
        has, times = message.HasField, self._times
        busy, memory_busy = message.utilization_percent, message.memory_utilization_percent
        watts, limit_watts = message.power_watts, message.power_limit_watts
        used, total = message.memory_used_bytes, message.memory_total_bytes
        gpu = ev.Gpu(
            message.uuid[_TEXT],
            message.index,
            _GPU_ACTIVITIES.get(message.picture, _NO_READING),
            times[message.picture_since],
            times[message.active_at],
            busy if busy or has("utilization_percent") else None,
            memory_busy if memory_busy or has("memory_utilization_percent") else None,
            _finite(watts) if watts or has("power_watts") else None,
            _finite(limit_watts) if limit_watts or has("power_limit_watts") else None,
            used if used or has("memory_used_bytes") else None,
            total if total or has("memory_total_bytes") else None,
            message.error[_TEXT],
            (),
            message.own_bytes,
        )
        if xids := message.xids:
            gpu.xids = tuple([ev.Xid(xid.code, self._times[xid.at]) for xid in xids[:32]])
            self.count(len(gpu.xids))
        return gpu

    def _exit(self, message: pb.Exit) -> ev.Exit:
        return ev.Exit(
            message.pid,
            self._times[message.at],
            message.code if message.HasField("code") else None,
            message.name[_TEXT],
            message.alone,
            _OOM_VERDICTS.get(message.oom, ev.OomVerdict.UNREADABLE),
            message.oom_proof[_TEXT],
            self._stacks.get(message.stack),
            self._times[message.stack_at],
            message.own_bytes,
            message.stack_is_exact,
        )

    def _network(self, message: pb.NetworkView) -> NetworkView:
        def moment(at: float) -> float | None:
            return None if self._times[at] == ev.NEVER else self._times[at]

        most = slice(limits.ROUTES_PER_PART)
        routes = [
            Route(
                each.local[_TEXT],
                each.peer[_TEXT],
                moment(each.unanswered_since),
                moment(each.sent_at),
                moment(each.answered_at),
                each.is_connecting,
            )
            for each in message.routes[most]
        ]
        self.count(len(routes))
        return NetworkView(
            tuple([address[_TEXT] for address in message.addresses[most]]),
            tuple(routes),
            tuple([name[_TEXT] for name in message.down_ports[most]]),
        )

    def _memory(self, message: pb.Memory) -> ev.Memory | None:
        if not message.limit_bytes:
            return None
        return ev.Memory(
            message.scope[_TEXT],
            message.limit_bytes,
            message.used_bytes,
            message.shm_size_bytes,
            message.shm_used_bytes,
            tuple([ev.MemoryHolder(h.pid, h.name[_TEXT], h.bytes) for h in message.others[:8]]),
            message.kills_group,
        )
