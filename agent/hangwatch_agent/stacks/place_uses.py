"""Tells what the time at a line goes to. Native calls leave no frame, so its text has to tell."""

import math
import re
import time
from collections.abc import Callable, Sequence

from hangwatch_agent.base.frames import Place
from hangwatch_agent.stacks.time_use import Use

_IN_COLLECTIVE = re.compile(
    r"/torch/distributed/(?:distributed_c10d|_functional_collectives|utils)\.py:"
    r"|/torch/distributed/pipelining/\w+\.py:_wait_batch_p2p$"
    r"|/torch/nn/parallel/distributed\.py:_(?:distributed_broadcast|pre_forward|match_|check_)"
    r"|/multiprocessing/synchronize\.py:wait$"
)
_IN_BACKWARD_OR_SYNC = re.compile(
    r"/torch/autograd/(?:graph|__init__)\.py:(?:_engine_run_backward|backward|grad)$"
    r"|/torch/cuda/(?:__init__|streams)\.py:synchronize$|/torch/_tensor\.py:__format__$"
)
_WAITING_LINE = re.compile(
    r"\.(?:(?P<collective>wait\(\)|(?i:all_?reduce|all_?gatherv?|barrier|bcast)\()"
    r"|(?:item|cpu|cuda|tolist|synchronize)\(|to\((?=.{0,200}(?:device|cuda)))"
)
_MOST_PLACES, _MOST_FILES = 8192, 1024
_RETRY_S = 20.0
"""Before a file that could not be read is tried again."""

ReadLines = Callable[[str], Sequence[str]]


class PlaceUses:
    """Reads each file of one job once, and keeps only the numbers of the lines that wait."""

    def __init__(self) -> None:
        self._places: dict[Place, Use] = {}
        self._files: dict[str, tuple[dict[int, Use], float]] = {}

    def of(self, place: Place, read_lines: ReadLines) -> Use:
        """`place` is the innermost frame of a sample."""
        if (known := self._places.get(place)) is not None:
            return known
        if len(self._places) > _MOST_PLACES or len(self._files) > _MOST_FILES:
            self._places, self._files = {}, {}
        name = f"{place.file}:{place.function}"
        if _IN_COLLECTIVE.search(name):
            use, is_final = Use.COLLECTIVE, True
        else:
            lines, retry_at = self._waiting_lines(place.file, read_lines)
            by_name = Use.SYNC if _IN_BACKWARD_OR_SYNC.search(name) else Use.WORK
            use, is_final = lines.get(place.line, by_name), retry_at == math.inf
        if is_final:
            self._places[place] = use
        return use

    def _waiting_lines(self, file: str, read_lines: ReadLines) -> tuple[dict[int, Use], float]:
        found = self._files.get(file)
        if found is None or found[1] < time.monotonic():
            lines = read_lines(file)
            calls = ((n, _WAITING_LINE.findall(line)) for n, line in enumerate(lines, 1))
            uses = {n: Use.COLLECTIVE if any(each) else Use.SYNC for n, each in calls if each}
            found = self._files[file] = uses, math.inf if lines else time.monotonic() + _RETRY_S
        return found
