"""Reads the heartbeats of one agent, and remembers the stacks and records that it has sent."""

import weakref
from typing import NamedTuple

from hangwatch_coordinator.catalog.frames import make_frame
from hangwatch_coordinator.ingest.agent_clock import MOST_S, AgentClock, Times
from hangwatch_coordinator.ingest.decoding import Decoder, HeartbeatRefused, at_most
from hangwatch_coordinator.ingest.records import DamagedRecord, SharedHistories, decode_record
from hangwatch_coordinator.ingest.timing import ReportedTiming, decode_timing
from hangwatch_coordinator.model.evidence import Node, Rank
from hangwatch_coordinator.model.records import Record
from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_proto import limits, stacks_pb2, timing_pb2
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.facts_message import facts_from

_TEXT = limits.TEXT_CHARS
_LINES_PER_FRAME = 8
_CALLS_PER_ENTRY, _SAMPLES_PER_ENTRY = 64, 4
"""So many calls, or samples, cost as much to decode as one thread or frame."""

SharedStacks = weakref.WeakValueDictionary[bytes, Stack]


class ReportedNode(NamedTuple):
    """One job's share of a heartbeat, as it came and as evidence."""

    message: pb.JobPart
    node: Node
    ranks: list[Rank]


class HeartbeatReader:
    """Reads the heartbeats of one stream, which refer to the stacks of earlier ones."""

    def __init__(self, shared_stacks: SharedStacks, shared_histories: SharedHistories) -> None:
        self.records = 0
        """How many entries the last heartbeat had, which is what decoding it cost."""
        self._shared = shared_stacks
        self._stacks: dict[int, Stack] = {}
        self._stack_bytes = 0
        self._histories = shared_histories
        self._probe_records: dict[int, Record | str] = {}
        self._clock, self._times = AgentClock(), Times(0.0, 0.0, 0.0, 0.0)

    def read(self, heartbeat: pb.Heartbeat, now: float) -> dict[str, ReportedNode]:
        """Return the jobs in a heartbeat, by key. Raises HeartbeatRefused."""
        if not 0 < heartbeat.clock < MOST_S:
            raise HeartbeatRefused(f"{heartbeat.clock} is not a time")
        at_most(len(heartbeat.parts), limits.PARTS_PER_AGENT, "jobs on one node")
        parts, name = heartbeat.parts[:], heartbeat.node[:255]
        at_most(sum(len(part.ranks) for part in parts), limits.RANKS_PER_AGENT, "ranks on one node")
        if heartbeat.forget_stacks:  # A new table: earlier decoders may still read the old one.
            self._stacks, self._stack_bytes = {}, 0
        at_most(len(self._stacks) + len(heartbeat.stacks), limits.STACKS_PER_STREAM, "stacks")
        self._times = self._clock.read(heartbeat.clock, now)
        decoder = Decoder(self._times, self._stacks, self._probe_records)
        for stack in heartbeat.stacks[:]:
            at_most(len(stack.frames), limits.FRAMES_PER_STACK, "frames in a stack")
            decoder.count(1 + len(stack.frames))
            number, stack.id = stack.id, 0
            self._stacks[number] = self._intern(stack)
        if heartbeat.records or self._probe_records:
            self._take_records(heartbeat, decoder)
        reported = {m.key[:64]: ReportedNode(m, *decoder.node(m, name, now)) for m in parts}
        self.records = decoder.records
        return reported

    def timing(self, message: timing_pb2.PartTiming, node: Node) -> ReportedTiming:
        """Return the timing of one job in the heartbeat that was read last."""
        timing = decode_timing(message, node.ranks, self._stacks, self._times)
        self.records += sum(len(batch.samples) for batch in timing.batches) // _SAMPLES_PER_ENTRY
        return timing

    def _take_records(self, heartbeat: pb.Heartbeat, decoder: Decoder) -> None:
        at_most(len(heartbeat.records), limits.RANKS_PER_AGENT, "records")
        kept = self._probe_records
        by_content: dict[bytes, Record | str] = {}  # A node's ranks mostly have equal records.
        for record in heartbeat.records[:]:
            calls, number, record.id = len(record.calls), record.id, 0
            entries = len(record.groups) + len(record.kinds) + len(record.synced)
            decoder.count(1 + entries + calls // _CALLS_PER_ENTRY)
            if calls:  # An agent sends the same calls only once, so no later record equals this.
                kept[number] = self._decode_record(record)
                continue
            content = record.SerializeToString()
            if content not in by_content:
                by_content[content] = self._decode_record(record)
            kept[number] = by_content[content]
        ranks = [rank for part in heartbeat.parts[:] for rank in part.ranks[:]]
        named = {number for rank in ranks for number in (rank.record, rank.running_record)} - {0}
        for number in kept.keys() - named:
            del kept[number]

    def _decode_record(self, message: pb.Record) -> Record | str:
        """Return the record, or why it is dropped."""
        try:
            return decode_record(message, self._stacks, self._histories, self._probe_records)
        except DamagedRecord as error:
            return str(error)

    def _intern(self, message: stacks_pb2.Stack) -> Stack:
        key = message.SerializeToString()
        self._stack_bytes += len(key)
        at_most(self._stack_bytes, limits.STACK_BYTES_PER_STREAM, "bytes of stacks")
        stack = self._shared.get(key)
        if stack is None:
            stack = self._shared[key] = Stack(map(_frame, message.frames[:]))
        return stack


def _frame(message: stacks_pb2.Frame) -> Frame:
    return make_frame(
        message.file[:_TEXT],
        message.line,
        message.function[:_TEXT],
        [(each.line, each.text[:_TEXT]) for each in message.source[-_LINES_PER_FRAME:]],
        exit_source=[(e.line, e.text[:_TEXT]) for e in message.exit_source[:_LINES_PER_FRAME]],
        facts=facts_from(message.facts),
        edited=message.edited,
        package_path=message.package_path[:_TEXT],
        installed=message.installed,
    )
