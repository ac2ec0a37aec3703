"""Builds frames."""

from collections.abc import Iterable

from hangwatch_coordinator.model.stacks import Frame
from hangwatch_proto.frames.facts import SourceFacts
from hangwatch_proto.frames.locations import locate
from hangwatch_proto.frames.statements import read_lines


def make_frame(
    file: str,
    line: int,
    function: str,
    source: Iterable[tuple[int, str]] = (),
    *,
    exit_source: Iterable[tuple[int, str]] = (),
    facts: SourceFacts | None = None,
    edited: bool = False,
    package_path: str = "",
    installed: bool = False,
) -> Frame:
    """Return a frame, given the fields of its message in stacks.proto.

    Where no agent has sent facts, as for a traceback in a log, they are read from the text.
    """
    location, source = locate(file, package_path, installed), tuple(source)
    facts = read_lines(source) if facts is None else facts
    return Frame(file, line, function, location, source, tuple(exit_source), facts, edited)


def library_path(frame: Frame) -> str:
    """Return what must be stored beside a frame's file to find its library again, if anything."""
    return "" if frame.location == locate(frame.file) else frame.location.short
