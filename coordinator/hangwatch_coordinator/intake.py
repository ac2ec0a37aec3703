"""Turns one agent's heartbeats into evidence, and refuses those that break the limits."""

import math
import weakref
from typing import get_args

from hangwatch_coordinator import evidence as ev
from hangwatch_coordinator.stacks import Frame, Stack
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb

_PICTURES: dict[int, ev.Picture] = dict(enumerate(get_args(ev.Picture)))
_OOM_VERDICTS: dict[int, ev.OomVerdict] = dict(enumerate(get_args(ev.OomVerdict)))
_CLOCK_DRIFT = 1e-3
_MAX_CLOCK_S = 1e10
_TEXT = limits.TEXT_CHARS

SharedStacks = weakref.WeakValueDictionary[bytes, Stack]


class Refused(Exception):
    """The heartbeat is not acceptable. The message goes back to the agent."""


def _at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Refused(f"{count} {what} is over the limit of {limit}")


def _finite(value: float) -> float | None:
    return value if 0 <= value < 1e6 else None


class Intake:
    def __init__(self, shared_stacks: SharedStacks) -> None:
        self._shared = shared_stacks
        self._stacks: dict[int, Stack] = {}
        self._offset, self._clock, self._heard_at = math.inf, 0.0, 0.0

    def begin(self, heartbeat: pb.Heartbeat, now: float) -> None:
        if not 0 < heartbeat.clock < _MAX_CLOCK_S:
            raise Refused(f"{heartbeat.clock} is not a time")
        _at_most(len(heartbeat.parts), limits.PARTS_PER_AGENT, "jobs on one node")
        _at_most(
            sum(len(p.ranks) for p in heartbeat.parts), limits.RANKS_PER_AGENT, "ranks on one node"
        )
        # The heartbeat that travelled fastest tells best how the two clocks differ.
        drifted = self._offset + _CLOCK_DRIFT * (now - self._heard_at)
        self._offset = min(
            now - heartbeat.clock, drifted if heartbeat.clock >= self._clock else math.inf
        )
        self._clock, self._heard_at = heartbeat.clock, now
        if heartbeat.forget_stacks:
            self._stacks.clear()
        _at_most(len(self._stacks) + len(heartbeat.stacks), limits.STACKS_PER_STREAM, "stacks")
        for stack in heartbeat.stacks:
            number, stack.id = stack.id, 0
            self._stacks[number] = self._intern(stack)

    def part(self, message: pb.JobPart, node: str, now: float) -> tuple[ev.Part, list[ev.Rank]]:
        _at_most(message.world_size, limits.WORLD_SIZE, "ranks in one job")
        _at_most(len(message.master_names), 64, "names for a master")
        fabric_at = self._time(message.fabric_at)
        ranks = [self._rank(rank, node, fabric_at) for rank in message.ranks]
        numbers = tuple(rank.rank for rank in ranks)
        if not numbers or max(numbers) >= message.world_size or len(set(numbers)) < len(numbers):
            raise Refused(f"{list(numbers)[:16]} are not ranks of a job of {message.world_size}")
        launcher = message.launcher
        part = ev.Part(
            node,
            numbers,
            now,
            self._memory(message.memory),
            launcher_stack=self._stacks.get(launcher.stack),
            launcher_exit_code=launcher.exit_code if launcher.HasField("exit_code") else None,
            interrupted=launcher.interrupted,
            killed=message.killed,
            may_be_partial=message.may_be_partial,
        )
        return part, ranks

    def _time(self, at: float) -> float:
        """Nothing has happened after the heartbeat. NaN fails both tests, and is never."""
        if at > self._clock:
            return self._clock + self._offset
        return at + self._offset if at and at > -_MAX_CLOCK_S else ev.NEVER

    def _intern(self, message: pb.Stack) -> Stack:
        _at_most(len(message.frames), limits.FRAMES_PER_STACK, "frames in a stack")
        key = message.SerializeToString()
        stack = self._shared.get(key)
        if stack is None:
            stack = self._shared[key] = Stack(
                Frame(
                    frame.file[:_TEXT],
                    frame.line,
                    frame.function[:_TEXT],
                    tuple((line.line, line.text[:_TEXT]) for line in frame.source[-8:]),
                    tuple(name[:_TEXT] for name in frame.hands_to[:32]),
                    frame.polls,
                    frame.edited,
                )
                for frame in message.frames
            )
        return stack

    def _rank(self, message: pb.Rank, node: str, fabric_at: float) -> ev.Rank:
        rank = ev.Rank(
            message.rank,
            node,
            self._process(message.process),
            self._time(message.observed_at),
            message.uid[:64],
            gpus=tuple([self._gpu(gpu) for gpu in message.gpus[:64]]),
            collective_at=self._time(message.collective_at),
            fabric_at=fabric_at,
            workers=message.workers,
            workers_bytes=message.workers_bytes,
            healthy_samples=message.healthy_samples,
            visits=message.visits,
            native_stack=self._stacks.get(message.native_stack),
        )
        if children := message.children:
            _at_most(len(children), limits.CHILDREN_PER_RANK, "children of a rank")
            rank.children = tuple(map(self._process, children))
        if message.HasField("exit"):
            rank.exit = self._exit(message.exit)
        if child_exits := message.child_exits:
            rank.child_exits = tuple(map(self._exit, child_exits[:64]))
        if message.HasField("failure"):
            failure = message.failure
            stack = self._stacks.get(failure.stack)
            rank.failure = ev.Failure(
                failure.text[:_TEXT], self._time(failure.at), stack, failure.uncaught
            )
        if collectives := message.collectives:
            rank.collectives = tuple(
                ev.Collective(
                    c.group[:_TEXT],
                    c.sequence,
                    c.operation[:_TEXT],
                    c.shape[:_TEXT],
                    c.pending,
                    c.last_sequence,
                )
                for c in collectives[:256]
            )
        return rank

    def _process(self, message: pb.Process) -> ev.Process:
        time, threads = self._time, message.threads
        _at_most(len(threads), limits.THREADS_PER_PROCESS, "threads in a process")
        if not threads:
            raise Refused(f"process {message.pid} has no threads")
        return ev.Process(
            message.pid,
            tuple([self._thread(thread) for thread in threads]),
            tuple(
                [
                    ev.Counter(
                        c.function[:_TEXT],
                        c.name[:_TEXT],
                        c.value,
                        time(c.changed_at),
                        c.rose,
                        c.loop_variable,
                    )
                    for c in message.counters[:32]
                ]
            ),
            message.parent_pid,
            message.name[:_TEXT],
            time(message.started_at),
            message.rss_bytes,
            message.own_bytes,
            time(message.busy_at),
            time(message.native_busy_at),
            time(message.io_at),
            time(message.traffic_at),
            message.retransmitting_to[:_TEXT],
            message.stack_error[:_TEXT],
        )

    def _thread(self, message: pb.Thread) -> ev.Thread:
        time = self._time
        return ev.Thread(
            message.id,
            message.name[:_TEXT],
            self._stacks.get(message.stack),
            message.state[:1],
            message.wait_channel[:_TEXT],
            message.system_call[:_TEXT],
            message.target[:_TEXT],
            time(message.ran_at),
            time(message.slept_at),
            time(message.busy_at),
            time(message.io_at),
            time(message.confirmed_at),
            time(message.frozen_since),
            time(message.place_since),
            tuple(message.awaits[: limits.THREADS_PER_PROCESS]),
        )

    def _gpu(self, message: pb.Gpu) -> ev.Gpu:
        has = message.HasField
        return ev.Gpu(
            message.uuid[:_TEXT],
            message.index,
            _PICTURES.get(message.picture, "no_reading"),
            self._time(message.picture_since),
            self._time(message.active_at),
            message.utilization_percent if has("utilization_percent") else None,
            message.memory_utilization_percent if has("memory_utilization_percent") else None,
            _finite(message.power_watts) if has("power_watts") else None,
            _finite(message.power_limit_watts) if has("power_limit_watts") else None,
            message.memory_used_bytes if has("memory_used_bytes") else None,
            message.memory_total_bytes if has("memory_total_bytes") else None,
            message.error[:_TEXT],
            tuple([ev.Xid(xid.code, self._time(xid.at)) for xid in message.xids[:32]]),
        )

    def _exit(self, message: pb.Exit) -> ev.Exit:
        return ev.Exit(
            message.pid,
            self._time(message.at),
            message.code if message.HasField("code") else None,
            message.name[:_TEXT],
            message.alone,
            _OOM_VERDICTS.get(message.oom, "unreadable"),
            message.oom_proof[:_TEXT],
            self._stacks.get(message.stack),
            self._time(message.stack_at),
            message.own_bytes,
        )

    def _memory(self, message: pb.Memory) -> ev.Memory | None:
        if not message.limit_bytes:
            return None
        return ev.Memory(
            message.scope[:_TEXT],
            message.limit_bytes,
            message.used_bytes,
            message.shm_size_bytes,
            message.shm_used_bytes,
            tuple([ev.Holder(h.pid, h.name[:_TEXT], h.bytes) for h in message.others[:8]]),
            message.kills_group,
        )
