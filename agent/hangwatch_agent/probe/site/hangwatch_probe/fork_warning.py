"""Keeps Python 3.12 and newer from warning of a fork when the only other thread is the probe's."""

from __future__ import annotations

import _warnings
import sys

from .support import fields, quietly, stat_fields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_WORDS = "is multi-threaded, use of fork"


class ForkWarningFilter:
    """A warnings filter that is in the job's list only from a fork until the warning about it.

    It goes straight into the list, because `warnings.filterwarnings` would make Python forget
    which warnings it has shown.
    """

    def __init__(self) -> None:
        self._entry = ("ignore", self, DeprecationWarning, None, 0)
        self._filters: list[Any] = []

    def insert(self, forker: FrameType) -> None:
        """Put the filter first, unless Python will not look at the filters for this fork."""
        self.remove()
        shown = [key for key in forker.f_globals.get("__warningregistry__", ()) if key != "version"]
        if any(_WORDS in text and line == forker.f_lineno for text, _, line in shown):
            return
        if forker.f_code.co_filename.endswith("/subprocess.py"):  # It forks for `preexec_fn`.
            return
        module = fields(sys.modules.get("warnings", _warnings))
        # From Python 3.14, each context may have a list of its own.
        self._filters = module["_get_filters"]() if "_get_filters" in module else module["filters"]
        self._filters.insert(0, self._entry)

    def remove(self) -> None:
        self._filters[:] = [entry for entry in self._filters if entry is not self._entry]
        self._filters = []

    def match(self, text: str) -> bool:
        """Python calls this as it would a regular expression's method of the same name."""
        if _WORDS not in text:
            return False
        self.remove()
        if quietly(_thread_count) != 2:
            # Were this no match, Python would skip the filter that has moved into its place. So
            # the warning is issued anew. Python drops it too if a filter makes it an error.
            quietly(_warnings.warn, text, DeprecationWarning, 3)
        return True


def _thread_count() -> int:
    return int(stat_fields("self")[17])
