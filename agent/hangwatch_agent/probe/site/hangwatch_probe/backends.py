"""Describes the backends of a process group by what torch built, and not by what the job asked for.

The name "nccl" stands for two implementations, depending on the release of torch.
"""

from __future__ import annotations

import sys

from .support import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NO_BACKENDS = ("", "undefined", "fake")
"""Names under which no call reaches another rank."""


class Backend:
    """One backend of a process group. It holds no reference that would keep the group alive."""

    def __init__(self, module: Any, group: Any, configured_name: str, device: str) -> None:
        self._device = quietly(lambda: sys.modules["torch"].device(device))
        implementation = self._implementation(group)
        built_name = quietly(lambda: implementation.name())
        self.name = str(built_name or configured_name).lower()
        """What the implementation calls itself, which also names its Flight Recorder."""
        devices = quietly(lambda: module.Backend.backend_capability[configured_name])
        self.on_stream = "cpu" not in devices if devices else configured_name == "nccl"
        """Whether its calls are queued on a device and return at once.

        That holds for a backend that serves no CPU. Releases without the table have only one such.
        """
        self.has_hook = False
        """Whether torch has attached its recording hook to the group."""
        self._is_numbered = True

    def sequence(self, group: Any) -> int | None:
        """Return how many calls it has numbered, or None if it does not number them."""
        if not self._is_numbered:  # Each refusal is a C++ exception, which is slow.
            return None
        try:
            return int(self._implementation(group)._get_sequence_number_for_group())
        except Exception:
            self._is_numbered = False
            return None

    def timeout_s(self, group: Any) -> float:
        """Return after how long torch gives up on one of its calls, or 0 if it does not tell."""
        implementation = self._implementation(group)
        return quietly(lambda: float(implementation.options._timeout.total_seconds())) or 0.0

    def _implementation(self, group: Any) -> Any:
        """Return torch's object for it, or None if asking that could run the job's own code."""
        if not _is_torchs(group):
            return None
        try:
            found = group._get_backend(self._device)
        except Exception:  # Before torch 2.0, a group is its own backend.
            return group
        return found if _is_torchs(found) else None


def _is_torchs(value: object) -> bool:
    return type(value).__module__.startswith("torch")


def configured_backends(configuration: str) -> dict[str, str]:
    """Return a type of device for each backend in the likes of "nccl" and "cpu:gloo,cuda:nccl"."""
    devices: dict[str, str] = {}
    for pair in str(configuration).lower().split(","):
        device, _, backend = pair.strip().rpartition(":")
        if backend not in _NO_BACKENDS:
            devices.setdefault(backend, device)
    return devices
