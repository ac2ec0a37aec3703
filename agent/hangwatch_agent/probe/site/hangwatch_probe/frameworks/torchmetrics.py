"""The torchmetrics metric whose state is being gathered."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..frames import Frame

_METRIC_FILE = "/torchmetrics/metric.py"
_GO_BETWEENS = ("/torchmetrics/", "/torch/", "/contextlib.py", "/lightning_utilities/")
_DEFERRING = ("/lightning/", "/pytorch_lightning/")


def synced_values(stacks: list[list[Frame]]) -> list[dict[str, Any]]:
    return [
        _describe(frames[depth:])
        for frames in stacks
        for depth, frame in enumerate(frames)
        if frame.f_code.co_name == "_sync_dist" and frame.f_code.co_filename.endswith(_METRIC_FILE)
    ]


def _describe(frames: list[Frame]) -> dict[str, Any]:
    metric = type(frames[0].f_locals["self"])
    value = {"library": "torchmetrics", "key": metric.__name__, "is_current": True}
    for frame in frames:
        file = frame.f_code.co_filename
        if any(package in file for package in _DEFERRING):
            break
        if not any(package in file for package in _GO_BETWEENS):
            return {**value, "hook": frame.f_code.co_name, "site": frame.place}
    return value
