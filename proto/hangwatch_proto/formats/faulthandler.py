"""Parses the stacks that Python's faulthandler prints, at a fatal signal or on request.

It goes line by line, since in a log the lines of several processes alternate behind prefixes.
"""

import re
import signal
from dataclasses import dataclass, field

from hangwatch_proto import limits
from hangwatch_proto.formats.values import Place, place_of

LINE = re.compile(
    r"Fatal Python error: (?P<fatal>.*)"
    r"|(?P<thread>Current thread|Thread) 0x[0-9a-f]+ .*\(most recent call first\)"
    r'|File "(?P<file>.{1,3000})", line (?P<line>\d{1,9}|\?+) in ?(?P<function>.*)'
)
"""Finds each of faulthandler's lines. Whatever stands before the match is the line's prefix."""

_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV, "Bus error": signal.SIGBUS,
    "Floating point exception": signal.SIGFPE, "Floating-point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}  # fmt: skip
"""Any other fatal error ends in SIGABRT."""
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")
_PROBE, _DISTRIBUTED = "/hangwatch_probe/", "/torch/distributed/"


@dataclass
class Dump:
    """The stacks of one process, as far as they have been read."""

    signal: int | None = None
    """The signal that ends the process. None if it goes on living."""
    threads: list[list[Place]] = field(default_factory=list)
    """The main thread comes last, and in each the innermost call comes first."""
    current: int | None = None
    """The index of the thread that took the signal, if that is one of Python's."""

    def add(self, line: re.Match[str]) -> None:
        """Add a match of `LINE`."""
        if (error := line["fatal"]) is not None:
            named = (number for name, number in _SIGNALS.items() if error.startswith(name))
            self.signal = next(named, signal.SIGABRT)
        elif line["thread"]:
            if len(self.threads) == limits.THREADS_PER_PROCESS:
                self._drop_a_thread()
            if line["thread"] == "Current thread":
                self.current = len(self.threads)
            self.threads.append([])
        elif self.threads and len(self.threads[-1]) < limits.FRAMES_PER_STACK:
            number = int(line["line"]) if line["line"].isdecimal() else 0
            file, function = _unescape(line["file"]), _unescape(line["function"].strip())
            self.threads[-1].append(place_of(file, number, function))

    def crashed_stack(self) -> list[Place]:
        """Return the stack of the thread that took the signal.

        If that was no Python thread, as when gloo or NCCL's watchdog aborts, return that of a
        thread inside a collective, or else of the main one.
        """
        if self.current is not None and self.threads[self.current]:
            return self.threads[self.current]
        stacks = [each for each in reversed(self.threads) if each and _PROBE not in each[-1].file]
        in_collective = (each for each in stacks if _DISTRIBUTED in each[0].file)
        return next(in_collective, stacks[0] if stacks else [])

    def _drop_a_thread(self) -> None:
        """Make room for the main thread, which is still to come, and keep the current one."""
        if self.current == len(self.threads) - 1:
            self.threads[0], self.current = self.threads[-1], 0
        self.threads.pop()


def last_crash(text: str) -> Dump:
    """Return the dump of the last fatal error in one process's output. It is empty if none."""
    dump, start = Dump(), text.rfind("Fatal Python error: ")
    for line in LINE.finditer(text, start) if start >= 0 else ():
        dump.add(line)
    return dump


def _unescape(text: str) -> str:
    """faulthandler prints only ASCII, and spells any other character as Python's source would."""
    return _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), text)
