"""Gathers the stacks in a log, whose lines may alternate with those of other processes.

The prefix of a line is whatever stands before the known text, and tells the processes apart.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from hangwatch_coordinator.catalog.frames import make_frame
from hangwatch_coordinator.catalog.meaning import ENTRY_FUNCTIONS
from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_coordinator.offline.logs.events import TEXT_CHARS, Raised, Where, Writer, error_text
from hangwatch_coordinator.offline.source_code import SourceCode
from hangwatch_coordinator.offline.text import writer_of
from hangwatch_proto import limits
from hangwatch_proto.formats import faulthandler
from hangwatch_proto.formats.assertions import with_its_check
from hangwatch_proto.formats.tracebacks import FRAME, HEADING
from hangwatch_proto.formats.values import Place
from hangwatch_proto.frames.locations import STANDARD_LIBRARY

_ANNOUNCEMENTS = {
    "Error executing job with overrides": True,  # Hydra hides the outer frames.
    "Exception ignored ": False,
    "Error in atexit.": False,
    "--- Logging error ---": False,
}
"""The lines that tell whether the next traceback is fatal."""
STACK_TRIGGERS = ("(most recent call ", '", line ')
TRIGGERS = (*STACK_TRIGGERS, "Fatal Python error: ", *_ANNOUNCEMENTS)

_ANNOUNCEMENT = re.compile("|".join(map(re.escape, _ANNOUNCEMENTS)))
_HEADING = re.compile(f"(?:╭─+ |(?:Original |Exception Group )?){re.escape(HEADING)}")
_CHAINED = re.compile(r"During handling of the above|The above exception was the direct cause")
_FRAME = re.compile(rf"{FRAME}\s*$")
_BOXED_FRAME = re.compile(r"│ (\S+\.py):(\d{1,9}) in (\S+)")
_ERROR = re.compile(
    r"(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception|Interrupt|Exit)(?:\([\w.]+\))?(?::|$)"
    r"|(?:\w+\.)+\w*(?:error|timeout):"
)
_ANY_CLASS = re.compile(r"[A-Z]\w*(?::|$)")
"""Any name is taken for an exception's behind a rank's tag, which other output lacks."""
_CLASS = re.compile(r"(?:(?:\w+\.)+_?[A-Z]\w*|(?:[A-Z][a-z]+){2,})(?<!Warning)(?::|$)")
_FROM_RAY = re.compile(r"ray::\S+\(\) \(pid=")
"""Ray follows such an error with the frames and the exception of its task, with no heading."""
_OWN_PACKAGES = ("", STANDARD_LIBRARY)
_OPEN_LINES = 2000
"""A stack that has not been continued for this many lines is over."""
_MOST_OPEN = 4096


@dataclass
class _Traceback:
    """A traceback whose exception is still to come."""

    is_chained: bool
    has_heading: bool = True
    """If not, it was cut off, or is a stack that was printed with no exception."""
    frames: list[Frame] = field(default_factory=list)
    awaits_source: bool = False


@dataclass(kw_only=True)
class ThreadDump(faulthandler.Dump):
    """faulthandler's stacks of one process, and where a log has them."""

    where: Where

    @property
    def is_whole(self) -> bool:
        """Whether the outermost frame of the main thread, which comes last, has been read."""
        if not (self.threads and self.threads[-1]):
            return False
        file, _, function = self.threads[-1][-1]
        return _function(function) in ENTRY_FUNCTIONS and not file.endswith("threading.py")

    @property
    def is_whole_crash(self) -> bool:
        return self.is_whole and self.signal is not None


class StackReader:
    """Reads the lines of tracebacks and of faulthandler."""

    def __init__(
        self,
        source: SourceCode,
        on_raised: Callable[[Writer, Raised, bool], None],
        on_threads: Callable[[Writer, ThreadDump], None],
    ) -> None:
        """Take the callbacks. `on_raised` is also told whether the exception is a chained one."""
        self._source, self._on_raised, self._on_threads = source, on_raised, on_threads
        self._tracebacks: dict[Writer, _Traceback] = {}
        self._dumps: dict[Writer, ThreadDump] = {}
        self._widths: dict[int, None] = {}
        self._last_line = -_OPEN_LINES
        self._announced: bool | None = None

    def expects_more(self, line: int) -> bool:
        """Return whether a stack is open, so that lines with none of the triggers matter too."""
        if line > self._last_line + _OPEN_LINES and (self._tracebacks or self._dumps):
            self.close()
        return line <= self._last_line + (_OPEN_LINES if self._tracebacks else 3)

    @property
    def has_thread_dumps(self) -> bool:
        return bool(self._dumps)

    def close_thread_dumps(self) -> None:
        for writer in list(self._dumps):
            self._close_dump(writer)

    def _close_dump(self, writer: Writer) -> None:
        dump = self._dumps.pop(writer)
        if not dump.is_whole_crash:
            self._on_threads(writer, dump)

    def close(self) -> None:
        self.close_thread_dumps()
        self._tracebacks, self._widths = {}, {}

    def read(self, rank: int | None, text: str, where: Where) -> bool:
        """Read a line, and return whether it was part of a stack. `text` follows any rank tag."""

        def writer(end: int) -> Writer:
            return Writer(rank) if rank is not None else Writer(None, writer_of(text[:end]))

        if len(self._tracebacks) + len(self._dumps) > _MOST_OPEN:
            self.close()
        if found := _ANNOUNCEMENT.search(text):
            self._announced = _ANNOUNCEMENTS[found[0]]
        elif found := _FRAME.search(text) or _BOXED_FRAME.search(text):
            self._add_frame(writer(found.start()), found, len(text[: found.start()].rstrip()))
        elif found := _HEADING.search(text):
            earlier = self._tracebacks.get(who := writer(found.start()))
            is_carried = found[0].startswith("Original") or "): (RANK " in text
            is_chained = bool(earlier and earlier.is_chained) or is_carried
            self._tracebacks[who] = _Traceback(is_chained)
        elif found := _CHAINED.search(text):
            self._tracebacks[writer(found.start())] = _Traceback(is_chained=True)
        elif found := faulthandler.LINE.search(text):
            self._add_to_dump(writer(found.start()), found, where)
        else:
            widths = [0] if rank is not None else self._widths
            if not any(self._continue(writer(width), text[width:], where) for width in widths):
                return False
        self._last_line = where.line
        return True

    def _add_frame(self, writer: Writer, found: re.Match[str], width: int) -> None:
        """Add a frame to the writer's traceback, whose heading a log that was cut may lack."""
        traceback = self._tracebacks.setdefault(writer, _Traceback(False, has_heading=False))
        traceback.frames.append(_frame(found[1], int(found[2]), found[3]))
        if len(traceback.frames) > limits.FRAMES_PER_STACK:
            del traceback.frames[limits.OUTERMOST_FRAMES]
        traceback.awaits_source = found.re is _FRAME
        if len(self._widths) < 16:
            self._widths[width] = None

    def _continue(self, writer: Writer, rest: str, where: Where) -> bool:
        """Read a source line or the exception of an open traceback. Return whether it was one."""
        traceback, text = self._tracebacks.get(writer), rest.strip()
        if traceback is None or not traceback.frames or not text:
            return False
        frames, is_indented = traceback.frames, rest.startswith(("   ", "\t"))
        is_class = _CLASS.match(text) or (writer.rank is not None and _ANY_CLASS.match(text))
        is_exception = _ERROR.match(text) or (traceback.has_heading and is_class)
        if is_exception and not (is_indented and traceback.awaits_source):
            del self._tracebacks[writer]
            self._on_raised(
                writer, self._raised(writer, traceback, text, where), traceback.is_chained
            )
            if _FROM_RAY.search(text):
                self._tracebacks[writer] = _Traceback(is_chained=True)
        elif traceback.awaits_source and is_indented:
            code = self._source.mask_code(text[:TEXT_CHARS])
            frames[-1], traceback.awaits_source = _frame(*frames[-1][:3], code), False
        else:
            return False
        return True

    def _raised(self, writer: Writer, traceback: _Traceback, text: str, where: Where) -> Raised:
        """Return the exception that ends a traceback, with what its frames say of its being caught.

        One that nothing caught has passed through the program's outermost frame. But people cut
        what they paste, and frameworks catch and print a worker's error before they end the job.
        """
        outermost, announced, self._announced = traceback.frames[0], self._announced, None
        is_whole = outermost.function in ENTRY_FUNCTIONS or bool(announced)
        is_fatal = is_whole if traceback.has_heading else writer.rank is not None
        masked = with_its_check(error_text(text, self._source), traceback.frames[-1].text)
        is_own = all(frame.location.package in _OWN_PACKAGES for frame in traceback.frames)
        is_from_handler = traceback.has_heading and is_own
        stack = _stack_of(tuple(reversed(traceback.frames)))
        return Raised(masked, stack, where, is_fatal, announced is not False, is_from_handler)

    def _add_to_dump(self, writer: Writer, found: re.Match[str], where: Where) -> None:
        dump = self._dumps.get(writer)
        if dump is None or found["fatal"] is not None or (found["thread"] and dump.is_whole):
            if dump is not None:
                self._close_dump(writer)
            dump = self._dumps[writer] = ThreadDump(where=where)
        dump.add(found)
        if dump.is_whole_crash:  # Now, or it would count for a later attempt.
            self._on_threads(writer, dump)


@lru_cache(maxsize=1 << 12)
def _frame(file: str, line: int, function: str | None, code: str = "") -> Frame:
    return make_frame(file, line, _function(function), [(line, code)] if code else ())


@lru_cache(maxsize=1 << 10)
def _stack_of(frames: tuple[Frame, ...]) -> Stack:
    """Return one object for a traceback that a log repeats, so that its meaning is cached."""
    return Stack(frames)


def frames_at(places: Iterable[Place]) -> list[Frame]:
    """Return the frames for the places that faulthandler has printed."""
    return [_frame(*place) for place in places]


def _function(name: str | None) -> str:
    """Return a function's name as it was before a web page swallowed `<module>`."""
    return (name or "<module>")[: limits.TEXT_CHARS]
