"""Builds frames."""

from collections.abc import Iterable

from hangwatch_coordinator.model.stacks import Frame
from hangwatch_proto.frames.locations import NATIVE_FILE as NATIVE_FILE
from hangwatch_proto.frames.locations import locate


def make_frame(
    file: str,
    line: int,
    function: str,
    source: Iterable[tuple[int, str]] = (),
    hands_to: Iterable[str] = (),
    polls: bool = False,
    edited: bool = False,
    package_path: str = "",
    installed: bool = False,
    loop_exits: Iterable[tuple[int, str]] = (),
    is_one_sided: bool = False,
) -> Frame:
    """The arguments are those of a Frame in watch.proto."""
    location = locate(file, package_path, installed)
    return Frame(
        file,
        line,
        function,
        location,
        tuple(source),
        tuple(hands_to),
        polls,
        edited,
        tuple(loop_exits),
        is_one_sided,
    )


def library_path(frame: Frame) -> str:
    """What must be stored beside a frame's file to find its library again. Mostly nothing."""
    return "" if frame.location == locate(frame.file) else frame.location.short
