"""Keeps the NVML process alive and turns its output into readings."""

import contextlib
import json
import logging
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hangwatch_agent.gpu.activity import GpuReading, GpuTracker
from hangwatch_agent.linux.kernel_log import KernelLog

log = logging.getLogger(__name__)

_WAIT_S = 0.3
"""How long a round waits for NVML."""
_STALE_S = 5.0
"""With no answer for this long, the GPUs count as unread."""
_RESTART_S = 30.0
"""With no answer for this long, the reader is replaced."""
LOST_AFTER_READINGS = 3
"""A GPU that answers "Unknown Error" so many times in a row, while another answers well, is lost.
All GPUs answer so in a container that has lost access to them, though its job runs on.
"""
_SILENCE = "NVML does not answer"
_MAX_WATTS = 10_000
"""A power reading above this is junk."""
_SAME_XID_S = 5.0
"""Two reports of one Xid code within this time are one error."""


class GpuMonitor:
    """Runs the NVML reader as a child process, and tracks each of the node's GPUs."""

    def __init__(self, kernel_log: KernelLog, clock: Callable[[], float] = time.monotonic) -> None:
        self.gpus: dict[int, GpuTracker] = {}
        self.error = ""
        self.absent = False
        """This machine has no NVIDIA driver at all."""
        self._kernel_log, self._clock = kernel_log, clock
        self._child: subprocess.Popen[bytes] | None = None
        self._killed: subprocess.Popen[bytes] | None = None
        self._started_at = self._asked_at = 0.0
        self._buffer = b""
        self._is_released = False
        self._pending_since: dict[int, float] = {}
        self._unknown_errors: dict[int, int] = {}

    def poll(self, wait_s: float = _WAIT_S, *, is_brief: bool = False) -> None:
        """Take a reading. A slow one is picked up by a later call.

        A brief one keeps each GPU's last memory, processes and NVLink traffic.
        """
        now = self._clock()
        if self._is_released:  # Any GPU may have been reset since.
            self._is_released, self._started_at = False, 0.0
            for index, gpu in self.gpus.items():
                self.gpus[index] = GpuTracker(GpuReading(index, gpu.reading.uuid, gpu.reading.bus))
        if not self.absent and (self._child is not None or self._start(now)):
            self._read(b"brief\n" if is_brief else b"\n", now, wait_s)
        while self._kernel_log.xids and self.gpus:
            xid = self._kernel_log.xids.popleft()
            for gpu in self.gpus.values():
                if f"{xid.bus}." in gpu.reading.bus.lower():
                    _note_xid(gpu, xid.code, xid.at)

    def release(self) -> None:
        """Let go of NVML until the next poll. While it is open, GPU resets and MIG changes fail."""
        self._is_released = True
        self.close()

    def close(self) -> None:
        if self._child is not None:
            self._killed, self._child = self._child, None
            self._killed.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in the driver.
                self._killed.communicate(timeout=0.2)

    def _read(self, request: bytes, now: float, wait_s: float) -> None:
        try:
            line = self._exchange(request, now, wait_s)
            if line:
                self._take(json.loads(line), self._clock())
            elif now - self._asked_at > _STALE_S:
                self._fail(_SILENCE)
                if now - self._asked_at > _RESTART_S:
                    self.close()
        except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError) as error:
            self._fail(
                "NVML crashed" if isinstance(error, OSError | EOFError) else "NVML gave junk"
            )
            self.close()

    def _start(self, now: float) -> bool:
        if self._started_at and now - self._started_at < _STALE_S * (1 if self.gpus else 12):
            return False
        if self._killed and self._killed.poll() is None:  # The next one would stick there too.
            return False
        self._started_at, self._asked_at, self._buffer = now, 0.0, b""
        self._pending_since, self._unknown_errors = {}, {}
        try:
            self._child = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name("nvml.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                bufsize=0,
            )
        except OSError as error:
            self._fail(f"cannot start the NVML reader: {error.strerror}")
        return self._child is not None

    def _exchange(self, request: bytes, now: float, wait_s: float) -> bytes:
        assert self._child and self._child.stdin and self._child.stdout
        if not self._asked_at:
            self._asked_at = now
            with contextlib.suppress(BrokenPipeError):  # Its last words are still to be read.
                self._child.stdin.write(request)
        waiter = select.poll()
        waiter.register(self._child.stdout, select.POLLIN)
        while b"\n" not in self._buffer and waiter.poll(wait_s * 1000):
            chunk = os.read(self._child.stdout.fileno(), 1 << 16)
            if not chunk:
                raise EOFError
            self._buffer += chunk
            if len(self._buffer) > 1 << 20:
                raise ValueError("endless line")
        if b"\n" not in self._buffer:
            return b""
        line, _, self._buffer = self._buffer.partition(b"\n")
        self._asked_at = 0.0
        return line

    def _take(self, answer: dict[str, Any], at: float) -> None:
        if "error" in answer:
            self.absent = answer["absent"]
            self._fail(f"NVML: {answer['error']}")
            self.close()
            return
        self.error = ""
        any_answers = any("utilization" in fields for fields in answer["gpus"])
        for fields in answer["gpus"]:
            self._take_reading(fields, at, others_answer=any_answers)
        for index, code in answer["xids"]:
            _note_xid(self.gpus[index], code % (1 << 32), at)

    def _take_reading(self, fields: dict[str, Any], at: float, *, others_answer: bool) -> None:
        index = fields["index"]
        known = self.gpus.get(index)
        if fields.get("pending"):
            if known is None:
                self.gpus[index] = GpuTracker(GpuReading(index, error=_SILENCE))
            elif at - self._pending_since.setdefault(index, at) > _STALE_S:
                _blank(known, _SILENCE, at)
            return
        self._pending_since.pop(index, None)
        errors = self._unknown_errors.get(index, 0) + 1 if fields.get("unknown_error") else 0
        self._unknown_errors[index] = errors
        reading = _reading(fields, known.reading if known else GpuReading(index))
        if errors >= LOST_AFTER_READINGS and others_answer and reading.power_watts is None:
            reading = replace(reading, lost=True)
        self.gpus.setdefault(index, GpuTracker(reading)).observe(reading, at)

    def _fail(self, reason: str) -> None:
        if reason != self.error and not self.absent:
            log.warning("no GPU readings: %s. `hangwatch doctor` may tell why.", reason)
        self.error = reason
        for gpu in self.gpus.values():
            _blank(gpu, reason, self._clock())


def _blank(gpu: GpuTracker, reason: str, at: float) -> None:
    if not gpu.reading.lost:
        gpu.observe(replace(gpu.reading, utilization=None, power_watts=None, error=reason), at)


def _note_xid(gpu: GpuTracker, code: int, at: float) -> None:
    """Note an Xid once, though NVML and the kernel log may both tell of it."""
    if not any(code == seen and abs(at - seen_at) < _SAME_XID_S for seen, seen_at in gpu.xids):
        gpu.xids.append((code, at))


def _reading(fields: dict[str, Any], last: GpuReading) -> GpuReading:
    utilization, processes = fields.get("utilization"), fields.get("processes")
    memory, error = fields.get("memory"), fields.get("error", "")
    if utilization and max(utilization) > 100:
        utilization, error = None, "NVML gave an impossible utilization"
    return GpuReading(
        index=last.index,
        uuid=fields.get("uuid", last.uuid),
        bus=fields.get("bus", last.bus),
        utilization=tuple(utilization) if utilization else None,
        clock_mhz=fields.get("clock_mhz", 0),
        throttle_reasons=fields.get("throttle_reasons", 0),
        power_watts=_watts(fields.get("power_watts")),
        power_limit_watts=_watts(fields.get("power_limit_watts")),
        memory=tuple(memory) if memory else None,
        processes=None if processes is None else dict(processes),
        # A counter that dropped to 0 for one failed reading would look like traffic in the next.
        nvlink_bytes=fields.get("nvlink_bytes", last.nvlink_bytes),
        error=error,
        lost=fields.get("lost", False),
    )


def _watts(value: float | None) -> float | None:
    return value if value is not None and value < _MAX_WATTS else None
