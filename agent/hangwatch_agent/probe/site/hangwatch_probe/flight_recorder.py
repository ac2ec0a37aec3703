"""Reads PyTorch's Flight Recorder, of which each backend has its own.

A backend either records by itself, or torch records for it through a hook on the process group.
"""

from __future__ import annotations

import os
import sys
from _functools import partial  # type: ignore[import-not-found]
from _io import BytesIO
from _thread import get_ident

from . import buffer_size, failures, graph_capture
from .support import fields, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHARED_DUMPER = "_dump_fr_trace"
"""It dumps the recorder that is named to it. Releases without the hook use it for gloo alone."""
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_BLOCKING_WAIT_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_KNOWN_VERSIONS = "2."
_MAX_DUMP_BYTES = 64 << 20


class BadDump(Exception):
    """A dump that must not be used. The message says why."""


def is_switched_on() -> bool:
    """Return whether torch keeps a record: unasked, or because the job or the probe asked."""
    is_asked = _size_variable() is not None or buffer_size.is_set_by_probe()
    return is_asked or not _is_older_than(buffer_size.RECORDS_BY_DEFAULT)


def why_absent(backend: str, has_hook: bool) -> str:
    """Return why this backend's calls are not recorded, or an empty string if they should be."""
    size = _size_variable()
    if size and os.environ[size].strip() == "0":
        return f"{size}=0 turns Flight Recorder off"
    if _binding(backend, has_hook) is None:
        return f"{torch_release()} has no Flight Recorder for the backend {backend}"
    if _is_older_than(buffer_size.FIRST_READABLE):
        return f"the Flight Recorder of {torch_release()} is too old to be read"
    for name in _BLOCKING_WAIT_VARIABLES if backend == "nccl" else ():
        # That backend then runs no watchdog, so every call would seem to be waited in for ever.
        if os.environ.get(name, "").lower() in ("1", "y", "t", "true"):
            return f"under {name}, Flight Recorder does not note which calls have finished"
    return ""


def torch_release() -> str:
    return f"torch {fields(sys.modules.get('torch')).get('__version__', '')}".strip()


def status(backend: str, has_hook: bool) -> dict[str, tuple[int, int]] | None:
    """Return the numbers of each group's last enqueued and last completed work.

    This touches neither the entries nor CUDA. It returns None for a release without that status.
    """
    dump = _binding(backend, has_hook, "_json")
    if dump is None:
        return None
    _, key, rest = dump(False, False).rpartition(b'"pg_status"')  # After every group's members.
    groups = sys.modules["json"].loads(b"{" + key + rest)["pg_status"] if key else {}
    return {
        number: (int(group["last_enqueued_collective"]), int(group["last_completed_collective"]))
        for number, group in (groups or {}).items()
    }


def read(backend: str, has_hook: bool) -> dict[str, Any]:
    """Return the whole dump of a backend that has a recorder, with the call sites."""
    dump = partial(_with_sites_if_possible, _binding(backend, has_hook))
    if backend != "nccl":  # Only the entries of the older NCCL backend hold CUDA events.
        return load(_without_importing_inductor(dump))
    data = graph_capture.outside_capture(partial(_without_importing_inductor, dump))
    if data is None:
        raise BadDump("the rank may be capturing a CUDA graph, which reading its record can break")
    return load(data)


def load(data: bytes) -> dict[str, Any]:
    if len(data) > _MAX_DUMP_BYTES:
        raise BadDump(f"Flight Recorder's dump is over {_MAX_DUMP_BYTES >> 20} MiB")
    base: Any = sys.modules["pickle"].Unpickler

    class DataUnpickler(base):  # type: ignore[misc]
        """Loads plain data only, and so runs no code."""

        def find_class(self, module: str, name: str) -> Any:
            raise BadDump("Flight Recorder's dump holds more than plain data")

    dump: dict[str, Any] = DataUnpickler(BytesIO(data)).load()
    version = str(dump.get("version"))
    if not version.startswith(_KNOWN_VERSIONS):
        raise BadDump(f"Flight Recorder's dump has the unknown version {version[:20]}")
    return dump


def _is_older_than(release: tuple[int, int]) -> bool:
    own = quietly(buffer_size.release_of, torch_release().partition(" ")[2])
    return own is not None and own < release


def _size_variable() -> str | None:
    return next((name for name in _SIZE_VARIABLES if os.environ.get(name)), None)


def _binding(backend: str, has_hook: bool, suffix: str = "") -> Any:
    """Return the function that dumps this backend's recorder, or None."""
    bindings = fields(sys.modules["torch._C"]._distributed_c10d)
    if f"_dump_{backend}_trace" in bindings:
        return bindings.get(f"_dump_{backend}_trace{suffix}")
    shared = bindings.get(_SHARED_DUMPER + suffix)
    if shared is None or backend == "gloo":
        return shared
    return partial(shared, backend=backend) if has_hook else None


def _with_sites_if_possible(dump: Any) -> Any:
    """Return a dump, without call sites if torch fails on them, as for a path not in UTF-8."""
    try:
        return dump()
    except (RuntimeError, UnicodeError) as error:
        without_sites = dump(includeStackTraces=False)
        failures.note("the lines of its last calls", error, is_final=True)
        return without_sites


def _without_importing_inductor(dump: Any) -> bytes:
    """To name frames, torch asks for `torch._inductor`, which would import 800 modules.

    While the dump runs, this thread alone is told that there is no such attribute.
    """
    torch, ours = fields(sys.modules["torch"]), get_ident()
    import_lazily = torch.get("__getattr__")

    def refuse_us(name: str) -> Any:
        if name == "_inductor" and get_ident() == ours:
            raise AttributeError(name)
        return import_lazily(name)  # type: ignore[misc]

    if import_lazily is None or "_inductor" in torch:
        return bytes(dump())
    torch["__getattr__"] = refuse_us
    try:
        return bytes(dump())
    finally:
        torch["__getattr__"] = import_lazily
