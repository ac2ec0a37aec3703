"""Samples the stacks of a process for a while with py-spy, which does not pause it."""

import json
import time
from typing import Any, NamedTuple

from hangwatch_agent.base.frames import Place
from hangwatch_agent.stacks import pyspy
from hangwatch_proto.formats.py_spy import bare_function
from hangwatch_proto.formats.values import clean, place_of, shorten

_OVERRUN_S, _STOPPING_S = 10.0, 4.0


Sample = tuple[Place, ...]
"""Innermost first."""


class RecordedThread(NamedTuple):
    """The samples of one Python thread, in the order in which they were taken."""

    name: str
    samples: list[Sample]


class Recorder:
    """Samples all threads of a process, idle ones too, for about `duration_s`.

    py-spy counts samples and not seconds, so only `stop` ends it on time. Raises StackError.
    """

    def __init__(self, pid: int, duration_s: int, rate: int) -> None:
        arguments = ["record", "--nonblocking", "--idle", "--full-filenames"]
        arguments += ["--format", "speedscope", "--output", "/dev/stdout"]
        arguments += ["--duration", str(duration_s), "--rate", str(rate)]
        self._run = pyspy.Run(arguments, pid)
        self._deadline = time.monotonic() + duration_s + _OVERRUN_S

    @property
    def cpu_s(self) -> float:
        return self._run.cpu_s

    def stop(self) -> None:
        self._deadline = time.monotonic() + _STOPPING_S
        self._run.interrupt()

    def finish(self) -> list[RecordedThread]:
        timeout_s = max(1, round(self._deadline - time.monotonic()))
        return parse(self._run.output(timeout_s))


def parse(output: bytes) -> list[RecordedThread]:
    """Read py-spy's speedscope document, before and after which it prints remarks."""
    try:
        text = output.decode(errors="replace")
        document, _ = json.JSONDecoder().raw_decode(text, text.index('{"$schema"'))
        places = list(map(_place, document["shared"]["frames"]))
        threads = []
        for profile in document["profiles"]:
            keys = list(map(tuple, profile["samples"]))
            stacks = {key: tuple(shorten([places[n] for n in key[::-1]])) for key in set(keys)}
            name = clean(profile["name"].partition(' "')[2].removesuffix('"'))
            threads.append(RecordedThread(name, [stacks[key] for key in keys]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise pyspy.StackError("py-spy printed something other than samples") from None
    return threads


def _place(frame: dict[str, Any]) -> Place:
    return Place(*place_of(frame["file"] or "", frame["line"] or 0, bare_function(frame["name"])))
