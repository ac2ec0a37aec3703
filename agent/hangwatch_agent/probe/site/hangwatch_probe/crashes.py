"""Has faulthandler write the stacks of a process that aborts or segfaults into its exit file."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys
from faulthandler import disable, enable, is_enabled
from os import closerange

from . import frames
from .files import ExitFile
from .support import named_like, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WORKER_SIGNALS = "torch.utils.data._utils.signal_handling"
_OPTIONS = {"c_stack": False} if sys.version_info >= (3, 14) else {}
_SIGNALS = (_signal.SIGSEGV, _signal.SIGFPE, _signal.SIGABRT, _signal.SIGBUS, _signal.SIGILL)
_NO_FILE = (1 << 31) - 1


class CrashStacks:
    """The probe's use of faulthandler, which ends as soon as the job wants it for itself.

    faulthandler writes to one file only. Until the job enables it, the job is told that it is off.
    Disabling it would remove the handlers that the job has set since, so it is muted instead.
    """

    def __init__(self, exit_file: ExitFile) -> None:
        self._exit_file = exit_file
        self._is_ours = False

    def start(self) -> None:
        if is_enabled():
            return
        for original, replacement in (
            (enable, lambda *arguments, **options: self._enable_for_job(*arguments, **options)),
            (disable, lambda: False if self._is_ours else disable()),
            (is_enabled, lambda: not self._is_ours and is_enabled()),
        ):
            setattr(faulthandler, original.__name__, named_like(original, replacement))
        os.closerange = named_like(closerange, lambda low, high: self._close_for_job(low, high))
        os.closerange.__module__ = "os"  # For pickle, since `posix` keeps the original.
        self._enable()

    def mute(self) -> None:
        if self._is_ours:
            enable(_NO_FILE, **_OPTIONS)

    def check_file(self) -> None:
        """Mute faulthandler if the job has closed the exit file, and so may reuse its number."""
        if not self._exit_file.is_open:
            self.mute()

    def enable_in_child(self) -> None:
        """Enable faulthandler in a fork, on top of the handlers of a DataLoader worker."""
        self._enable()
        module: Any = sys.modules.get(_WORKER_SIGNALS)
        if module is None:
            return
        set_handlers = module._set_worker_signal_handlers

        def set_handlers_below_ours() -> Any:
            quietly(self._disable)
            try:
                return set_handlers()
            finally:
                quietly(self._enable)

        module._set_worker_signal_handlers = set_handlers_below_ours

    def _enable(self) -> None:
        if (
            self._exit_file.descriptor
            and self._exit_file.is_open
            and (self._is_ours or not is_enabled())
        ):
            enable(self._exit_file.descriptor.number, all_threads=frames.can_be_read(), **_OPTIONS)
            self._is_ours = True

    def _disable(self) -> None:
        """Disable faulthandler and put Python's handlers back. Only the main thread may."""
        if self._is_ours:
            self._is_ours, handlers = False, _python_handlers()
            disable()
            for number, handler in handlers.items():
                _signal.signal(number, handler)

    def _close_for_job(self, low: int, high: int) -> None:
        """Close descriptors for the job, and mute faulthandler if its file is among them."""
        closerange(low, high)
        quietly(self.check_file)

    def _enable_for_job(self, *arguments: Any, **options: Any) -> None:
        """Enable faulthandler for the job, on top of its Python handlers, as without us."""
        if _python_handlers():
            quietly(self._disable)
        enable(*arguments, **options)
        self._is_ours = False


def _python_handlers() -> dict[int, Any]:
    handlers = {number: _signal.getsignal(number) for number in _SIGNALS}
    return {n: each for n, each in handlers.items() if each not in (None, _signal.SIG_DFL)}
