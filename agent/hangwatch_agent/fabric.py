"""Whether the node's InfiniBand ports move data."""

import contextlib
from pathlib import Path

from hangwatch_agent import procfs

_BULK_BYTES_PER_S = 4 << 20
_BYTES_PER_COUNT = 4


class Fabric:
    def __init__(self, root: Path = Path("/sys/class/infiniband")) -> None:
        self.counters = [str(path) for path in root.glob("*/ports/*/counters/port_*_data")]
        self.moved_at = 0.0
        self._last: tuple[float, int] | None = None

    def read(self, now: float) -> None:
        total = 0
        for path in self.counters:
            with contextlib.suppress(OSError):
                total += procfs.numbers(path, 1)[0] * _BYTES_PER_COUNT
        # After a gap, the bytes may be from before the pause that we are asking about.
        then, before = self._last or (now, total)
        if 0 < now - then < 5 and total - before >= _BULK_BYTES_PER_S * (now - then):
            self.moved_at = now
        self._last = now, total
