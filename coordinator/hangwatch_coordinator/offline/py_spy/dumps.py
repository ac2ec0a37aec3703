"""The processes and threads of saved dumps. Of command lines and locals, integers alone stay."""

from dataclasses import dataclass, field
from functools import lru_cache

from hangwatch_coordinator.catalog.frames import make_frame
from hangwatch_coordinator.model.evidence import Exit, LoopCounter
from hangwatch_coordinator.model.stacks import Frame
from hangwatch_proto import limits
from hangwatch_proto.counter_names import is_named_step
from hangwatch_proto.formats.py_spy import bare_function
from hangwatch_proto.frames.locations import NATIVE_FILE


@dataclass
class DumpedThread:
    """One thread, as a dump shows it."""

    id: int
    name: str
    is_active: bool
    """On a processor: it computes, or spins while it waits for a GPU."""
    frames: list[Frame] = field(default_factory=list)
    """Innermost first, native ones included."""
    counters: list[LoopCounter] = field(default_factory=list)
    rank_local: int | None = None

    def add_integer(self, name: str, value: int) -> None:
        """Keep a local of the frame that was added last, if it gives the rank or a step."""
        if not self.frames or self.frames[-1].location.package:
            return
        if name in ("rank", "global_rank"):
            self.rank_local = value
        elif is_named_step(name):
            self.counters.append(LoopCounter(self.frames[-1].function, name, value))


@dataclass
class DumpedProcess:
    """One dump of one process."""

    pid: int
    """0 if the dump does not say."""
    labels: tuple[str, ...]
    """What stood before each of its lines, then the heading above it."""
    threads: list[DumpedThread] = field(default_factory=list)
    parent_pid: int = 0
    command_hash: int = 0
    rank_option: int | None = None
    local_rank_option: int | None = None
    exit: Exit | None = None
    short_paths: dict[str, str] = field(default_factory=dict)
    """From JSON: how the text form would spell each path."""
    file: str = ""


@lru_cache(maxsize=1 << 14)
def frame_of(function: str, file: str, line: int) -> Frame:
    frame = make_frame(file[: limits.TEXT_CHARS], line, function[: limits.TEXT_CHARS])
    return frame if is_native(frame) else frame._replace(function=bare_function(frame.function))


@lru_cache(maxsize=1 << 14)
def is_native(frame: Frame) -> bool:
    """Return whether it is of compiled code, which py-spy's text form does not mark."""
    if frame.file.endswith((".py", ">")):
        return False
    return not frame.line or bool(NATIVE_FILE.search(frame.file))
