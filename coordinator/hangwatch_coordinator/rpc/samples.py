"""Turns what the agents of a job have sampled into the samples of its ranks."""

import zlib

from google.protobuf.message import DecodeError

from hangwatch_coordinator.catalog.frames import make_frame
from hangwatch_coordinator.model.profile import Gap, RankSamples, ThreadSamples
from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_proto import limits, profiling
from hangwatch_proto import profile_pb2 as pb
from hangwatch_proto.facts_message import facts_from

_TEXT = limits.TEXT_CHARS
_GAPS = {
    pb.ProfileUpdate.DELIVERED: Gap.NO_TURN,
    pb.ProfileUpdate.NOT_BEGUN: Gap.NOT_BEGUN,
    pb.ProfileUpdate.BUSY: Gap.BUSY,
}


class SampleReader:
    """Reads one node after another. Frames and stacks are shared among all of them."""

    def __init__(self) -> None:
        self.ranks: dict[int, RankSamples] = {}
        self._frame_numbers: dict[tuple[str, int, str], int] = {}
        self._frames: list[Frame] = []
        self._call_numbers: dict[tuple[int, int], int] = {}
        self._calls = [(0, 0)]
        """The parent and the frame of each call, as in NodeSamples, but for the whole job."""
        self._stacks: dict[int, Stack] = {}

    def read(self, update: pb.ProfileUpdate) -> None:
        gap = _GAPS.get(update.outcome, Gap.BROKEN_OFF)
        ranks = {number: RankSamples(number, update.node, gap=gap) for number in update.ranks}
        try:
            if update.samples:
                self._fill(ranks, _unpack(update.samples))
        except (zlib.error, DecodeError, LookupError, ValueError):
            ranks = {n: RankSamples(n, update.node, gap=Gap.DAMAGED) for n in update.ranks}
        for number, rank in ranks.items():
            if rank.threads or number not in self.ranks:  # Two agents may report one rank.
                self.ranks[number] = rank

    def _fill(self, ranks: dict[int, RankSamples], message: pb.NodeSamples) -> None:
        if (
            len(message.frames) > profiling.FRAMES_PER_NODE
            or len(message.call_frames) > profiling.CALLS_PER_NODE
        ):
            raise ValueError("too many frames or calls")
        frames, calls = list(map(self._frame_number, message.frames)), [0]
        for parent, frame in zip(message.call_parents, message.call_frames, strict=True):
            key = calls[parent], frames[frame]
            calls.append(self._call_numbers.setdefault(key, len(self._calls)))
            if calls[-1] == len(self._calls):
                self._calls.append(key)
        for recording in message.recordings:
            if (rank := ranks.get(recording.rank)) is None:
                continue
            for thread in recording.threads:
                stacks = tuple([self._stack(calls[call]) for call in thread.stacks])
                counts, rate = tuple(thread.counts), recording.rate
                if not (rate and counts and all(counts) and len(counts) == len(stacks)):
                    raise ValueError("a thread without samples")
                name, child_pid = thread.name[:_TEXT], recording.child_pid
                rank.threads.append(
                    ThreadSamples(name, child_pid, recording.round, rate, stacks, counts)
                )
        for number in ranks.keys() & message.errors:
            ranks[number].gap, ranks[number].error = Gap.UNREADABLE, message.errors[number][:_TEXT]

    def _frame_number(self, message: pb.SampledFrame) -> int:
        """Return a frame's number, which is the same wherever a node has the frame's file."""
        frame = make_frame(
            message.file[:_TEXT],
            message.line,
            message.function[:_TEXT],
            [(message.line, message.text[:_TEXT])] if message.text else [],
            facts=facts_from(message.facts),
            package_path=message.package_path[:_TEXT],
            installed=message.installed,
        )
        key = frame.location.short, frame.line, frame.function
        if key not in self._frame_numbers:
            self._frame_numbers[key] = len(self._frames)
            self._frames.append(frame)
        return self._frame_numbers[key]

    def _stack(self, innermost: int) -> Stack:
        if (stack := self._stacks.get(innermost)) is None:
            frames: list[Frame] = []
            call = innermost
            while call and len(frames) < limits.FRAMES_PER_STACK:
                call, frame = self._calls[call]
                frames.append(self._frames[frame])
            if not frames:
                raise ValueError("an empty stack")
            stack = self._stacks[innermost] = Stack(frames)
        return stack


def _unpack(samples: bytes) -> pb.NodeSamples:
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(samples, profiling.UNPACKED_BYTES)
    if not unpacker.eof:
        raise ValueError("cut short, or too large")
    return pb.NodeSamples.FromString(data)
