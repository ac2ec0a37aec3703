"""Keeps a reading of NCCL's record from breaking the capture of a CUDA graph.

That reading queries CUDA events, which CUDA forbids while any thread captures. CUDA cannot be
asked whether some thread does, so the probe looks at torch's graph objects. It patches nothing
for this, calls nothing in `torch.cuda`, and makes no CUDA context.
"""

from __future__ import annotations

import os
import sys

from .support import fields, instances, quietly, subclasses

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_RELAXED_MODE = 2
"""CU_STREAM_CAPTURE_MODE_RELAXED."""


def outside_capture(read: Callable[[], bytes]) -> bytes | None:
    """Return what `read` gives, or None without calling it if a capture may be under way.

    A capture that uses no graph of torch's cannot be seen. For those, CUDA is told that this
    thread's queries do not concern any capture.
    """
    mode = quietly(_exchange_capture_mode, _RELAXED_MODE)
    try:
        return None if _has_unfinished_graph() else read()
    finally:
        if mode is not None:
            quietly(_exchange_capture_mode, mode)


def _has_unfinished_graph() -> bool:
    """Return whether some graph's capture has not ended. It may also not have begun."""
    base: Any = fields(sys.modules["torch._C"]).get("_CUDAGraph")
    classes = subclasses(base) if base else []
    if not classes:
        return False
    # Each instance refers to its class, so these counts show a graph that is made meanwhile.
    references = list(map(sys.getrefcount, classes))
    # `pool` only returns a field, and raises unless a capture has ended.
    is_unfinished = any(quietly(lambda g: base.pool(g), one) is None for one in instances(classes))
    return is_unfinished or references != list(map(sys.getrefcount, classes))


def _exchange_capture_mode(mode: int) -> int | None:
    """Set this thread's mode and return its former one. This fails if no driver is loaded yet."""
    ctypes = sys.modules["ctypes"]  # torch has imported it.
    driver, value = ctypes.PyDLL("libcuda.so.1", os.RTLD_NOLOAD), ctypes.c_int(mode)
    error = driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(value))
    return None if error else int(value.value)
