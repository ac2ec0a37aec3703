"""What a stream remembers between heartbeats, and the limits on a heartbeat as a whole."""

import weakref
from typing import NamedTuple

from hangwatch_coordinator.agent_clock import MOST_S, AgentClock
from hangwatch_coordinator.decoding import Decoder, Refused, at_most
from hangwatch_coordinator.evidence import Part, Rank
from hangwatch_coordinator.stacks import Frame, Stack
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb

_TEXT = limits.TEXT_CHARS

SharedStacks = weakref.WeakValueDictionary[bytes, Stack]


class Told(NamedTuple):
    message: pb.JobPart
    part: Part
    ranks: list[Rank]


class Intake:
    def __init__(self, shared_stacks: SharedStacks) -> None:
        self.records = 0
        """How many the last heartbeat had."""
        self._shared = shared_stacks
        self._stacks: dict[int, Stack] = {}
        self._stack_bytes = 0
        self._clock = AgentClock()

    def read(self, heartbeat: pb.Heartbeat, now: float) -> dict[str, Told]:
        """Its parts, by key. Raises Refused."""
        if not 0 < heartbeat.clock < MOST_S:
            raise Refused(f"{heartbeat.clock} is not a time")
        at_most(len(heartbeat.parts), limits.PARTS_PER_AGENT, "jobs on one node")
        parts, node = heartbeat.parts[:], heartbeat.node[:255]
        at_most(sum(len(part.ranks) for part in parts), limits.RANKS_PER_AGENT, "ranks on one node")
        if heartbeat.forget_stacks:  # A new table: earlier decoders may still read the old one.
            self._stacks, self._stack_bytes = {}, 0
        at_most(len(self._stacks) + len(heartbeat.stacks), limits.STACKS_PER_STREAM, "stacks")
        decoder = Decoder(self._clock.read(heartbeat.clock, now), self._stacks)
        for stack in heartbeat.stacks[:]:
            at_most(len(stack.frames), limits.FRAMES_PER_STACK, "frames in a stack")
            decoder.count(1 + len(stack.frames))
            number, stack.id = stack.id, 0
            self._stacks[number] = self._intern(stack)
        told = {m.key[:64]: Told(m, *decoder.part(m, node, now)) for m in parts}
        self.records = decoder.records
        return told

    def _intern(self, message: pb.Stack) -> Stack:
        key = message.SerializeToString()
        self._stack_bytes += len(key)
        at_most(self._stack_bytes, limits.STACK_BYTES_PER_STREAM, "bytes of stacks")
        stack = self._shared.get(key)
        if stack is None:
            stack = self._shared[key] = Stack(
                Frame(
                    frame.file[:_TEXT],
                    frame.line,
                    frame.function[:_TEXT],
                    tuple([(line.line, line.text[:_TEXT]) for line in frame.source[-8:]]),
                    tuple([name[:_TEXT] for name in frame.hands_to[:32]]),
                    frame.polls,
                    frame.edited,
                )
                for frame in message.frames[:]
            )
        return stack
