"""Numbers stacks, so that a stream carries each distinct one only once."""

from collections.abc import Iterable

from hangwatch_agent.stacks.source import Stack
from hangwatch_proto import limits, stacks_pb2
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.facts_message import facts_message
from hangwatch_proto.formats.values import clean


class StackTable:
    """The stacks that one stream has carried, by number."""

    def __init__(self) -> None:
        self._ids: dict[Stack, int] = {}
        self._heartbeat = pb.Heartbeat()

    def begin(self) -> pb.Heartbeat:
        """Start a heartbeat. It must be sent, because later ones rely on its stacks."""
        full = len(self._ids) > limits.STACKS_PER_STREAM // 4
        if full:
            self._ids.clear()
        self._heartbeat = pb.Heartbeat(forget_stacks=full)
        return self._heartbeat

    def id_of(self, stack: Stack | None) -> int:
        if stack is None:
            return 0
        if (known := self._ids.get(stack)) is not None:
            return known
        if len(self._ids) >= limits.STACKS_PER_STREAM:
            return 0
        message = self._heartbeat.stacks.add(id=len(self._ids) + 1)
        for frame in stack:
            message.frames.add(
                file=frame.file,
                line=frame.line,
                function=frame.function,
                source=_source_lines(frame.source),
                exit_source=_source_lines(frame.exit_source),
                facts=facts_message(frame.facts),
                edited=frame.edited,
                package_path=clean(frame.package_path),
                installed=frame.installed,
            )
        self._ids[stack] = message.id
        return message.id


def _source_lines(lines: Iterable[tuple[int, str]]) -> list[stacks_pb2.SourceLine]:
    return [stacks_pb2.SourceLine(line=line, text=text) for line, text in lines]
