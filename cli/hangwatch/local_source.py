"""Gives `analyze` the agent's reading and masking of source code."""

import os
import time
from collections import deque
from collections.abc import Sequence

from hangwatch_agent.base.code_masking import mask_excerpt
from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.base.frames import RawFrame
from hangwatch_agent.base.masking import Masker
from hangwatch_agent.stacks.backward_calls import backward_stack
from hangwatch_agent.stacks.source import SourceReader
from hangwatch_coordinator.catalog.frames import make_frame
from hangwatch_coordinator.model.stacks import Frame
from hangwatch_coordinator.offline.source_code import Place

_REMEMBERED_SECRETS = 32


class LocalSource:
    """Source lines from this machine, where a cluster's shared folders often still have them."""

    def __init__(self) -> None:
        self._reader = SourceReader(ReaderPool(), Masker(), send_text=True)
        self._secrets: deque[str] = deque(maxlen=_REMEMBERED_SECRETS)
        """Those of the latest source lines in a log, which the exception below may repeat."""

    def mask_code(self, line: str) -> str:
        masked, secrets = mask_excerpt(line)
        self._secrets.extend(secrets.difference(self._secrets))
        return masked

    def mask_prose(self, text: str) -> str:
        return self._reader.masker.prose(text, self._secrets)

    def frames(self, places: Sequence[Place], ran_at: float) -> list[Frame]:
        started_at = _as_monotonic(ran_at)
        return [self._frame(place, started_at) for place in places]

    def backward_places(self, stacks: Sequence[Sequence[Place]], ran_at: float) -> list[Place]:
        started_at = _as_monotonic(ran_at)

        def unchanged_lines(file: str) -> list[str]:
            is_usable = bool(self._frame((file, 1, ""), started_at).source)
            return self._reader.lines(os.getpid(), started_at, file) if is_usable else []

        visited = [[RawFrame(*place, {}, {}, {}) for place in stack] for stack in stacks]
        # A dump does not say where the thread stood last, so the first stack is empty.
        found = backward_stack([[], *visited], unchanged_lines)
        return [(frame.file, frame.line, frame.function) for frame in found]

    def _frame(self, place: Place, started_at: float) -> Frame:
        """A dump may name any file, so only Python's are opened."""
        file = place[0]
        if file.startswith("/") and file.endswith(".py") and file.isprintable():
            [found] = self._reader.annotate(os.getpid(), started_at, [RawFrame(*place, {}, {}, {})])
            if not found.edited:
                return make_frame(
                    *place,
                    found.source,
                    package_path=found.package_path,
                    installed=found.installed,
                    exit_source=found.exit_source,
                    facts=found.facts,
                )
        return make_frame(*place)


def _as_monotonic(unix_time: float) -> float:
    return time.monotonic() - (time.time() - unix_time)
