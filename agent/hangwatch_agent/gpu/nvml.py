"""Prints one line of JSON with every GPU's readings for each line that it is sent.

This runs as a process of its own, because NVML can hang or crash on a sick GPU. The line "brief"
reads only how busy each GPU is, and repeats its last memory, processes and NVLink traffic.
"""

import contextlib
import ctypes
import json
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml

_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_NVLINK_DATA_FIELDS = (138, 139)
"""NVML's fields for KiB sent and received."""
_ALL_LINKS = 0xFFFFFFFF
_THROTTLED_FOR_IDLING = 1
_WAIT_S = 2.0
"""For how long a slow GPU holds back the readings of the others, once."""


class Device:
    """One GPU, and the readings that its driver has turned out not to offer."""

    def __init__(self, index: int, events: Any) -> None:
        self.index = index
        self._events = events
        self._is_reading = False
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._readings: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._handle: Any = None
        self._constants: dict[str, Any] = {}
        self._details: dict[str, Any] = {}
        self._unsupported: set[str] = set()
        threading.Thread(target=self._serve, daemon=True).start()

    def begin_reading(self, *, is_brief: bool) -> bool:
        """Start a reading on its own thread, so that a call that hangs costs only this GPU.

        Tells whether it began one, which it does not before the last has been taken.
        """
        if self._is_reading:
            return False
        self._is_reading = True
        self._requests.put(is_brief)
        return True

    def take_reading(self, deadline: float) -> dict[str, Any]:
        try:
            reading = self._readings.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            return {"index": self.index, "pending": True}
        self._is_reading = False
        return reading

    def has_handle(self, handle: Any) -> bool:
        """Tell whether the handle is this GPU's. NVML will not tell the index of a lost one."""
        ours, theirs = (ctypes.cast(h, ctypes.c_void_p).value for h in (self._handle, handle))
        return ours == theirs

    def _serve(self) -> None:
        while True:
            is_brief = self._requests.get()
            try:
                self._readings.put(self._read(is_brief=is_brief))
            except Exception:
                self._readings.put({"index": self.index, "error": "the NVML reader failed"})

    def _read(self, *, is_brief: bool) -> dict[str, Any]:
        """Read the GPU. A reading that fails is left out, and a lost GPU gets an `error`."""
        reading: dict[str, Any] = {"index": self.index}
        try:
            if self._handle is None:
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(self.index)
                self._listen_for_xids()
                self._constants = self._ask(_CONSTANTS)
            if not (is_brief and self._details):
                self._details = self._ask(_DETAILS)
            reading |= self._details | self._ask(_LOAD)
        except pynvml.NVMLError as error:
            reading |= _failure(error, str(error))
        return reading | self._constants

    def _listen_for_xids(self) -> None:
        if self._events is not None:
            kind = pynvml.nvmlEventTypeXidCriticalError
            with contextlib.suppress(pynvml.NVMLError):  # Xids then come from the kernel log alone.
                pynvml.nvmlDeviceRegisterEvents(self._handle, kind, self._events)

    def _ask(self, questions: dict[str, Callable[[Any], Any]]) -> dict[str, Any]:
        answers: dict[str, Any] = {}
        for name, ask in questions.items():
            if name in self._unsupported:
                continue
            try:
                answers[name] = ask(self._handle)
            except pynvml.NVMLError as error:
                if error.value in _LOST:
                    raise
                if error.value in _UNSUPPORTED:
                    self._unsupported.add(name)
                elif name == "utilization":
                    answers |= _failure(error, f"NVML: {error}")
            except UnicodeDecodeError:  # pynvml decodes the driver's text itself.
                self._unsupported.add(name)
        return answers


def _failure(error: pynvml.NVMLError, text: str) -> dict[str, Any]:
    is_unknown = error.value == pynvml.NVML_ERROR_UNKNOWN
    return {"error": text, "lost": error.value in _LOST, "unknown_error": is_unknown}


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _utilization(handle: Any) -> tuple[int, int]:
    rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
    return rates.gpu, rates.memory


def _memory(handle: Any) -> tuple[int, int]:
    info = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return info.used, info.total


def _processes(handle: Any) -> list[tuple[int, int]]:
    return [
        (p.pid, p.usedGpuMemory or 0) for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    ]


def _nvlink_bytes(handle: Any) -> int:
    wanted = [(field, _ALL_LINKS) for field in _NVLINK_DATA_FIELDS]
    try:
        fields = pynvml.nvmlDeviceGetFieldValues(handle, wanted)
    except TypeError:  # An older pynvml takes no scope with a field.
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED) from None
    for field in fields:
        if field.nvmlReturn != pynvml.NVML_SUCCESS:
            raise pynvml.NVMLError(field.nvmlReturn)
    return sum(int(field.value.ullVal) << 10 for field in fields)


_CONSTANTS: dict[str, Callable[[Any], Any]] = {
    "uuid": lambda handle: _text(pynvml.nvmlDeviceGetUUID(handle)),
    "bus": lambda handle: _text(pynvml.nvmlDeviceGetPciInfo(handle).busId),
    "power_limit_watts": lambda handle: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000,
}
_DETAILS: dict[str, Callable[[Any], Any]] = {
    "memory": _memory,
    "processes": _processes,
    "nvlink_bytes": _nvlink_bytes,
}
_LOAD: dict[str, Callable[[Any], Any]] = {
    "utilization": _utilization,
    "power_watts": lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    "clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
    "throttle_reasons": lambda handle: (
        pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) & ~_THROTTLED_FOR_IDLING
    ),
}


def _new_xids(events: Any, devices: list[Device]) -> list[tuple[int, int]]:
    xids: list[tuple[int, int]] = []
    try:
        for _ in range(0 if events is None else 32):
            event = pynvml.nvmlEventSetWait(events, 0)
            xids += [(d.index, event.eventData) for d in devices if d.has_handle(event.device)]
    except pynvml.NVMLError:  # A timeout, when there are no more.
        pass
    return xids


def main() -> None:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        print(json.dumps({"error": str(error), "absent": absent}), flush=True)
        return
    try:
        events = pynvml.nvmlEventSetCreate()
    except pynvml.NVMLError:
        events = None
    devices = [Device(index, events) for index in range(count)]
    for line in sys.stdin:
        deadline, is_brief = time.monotonic() + _WAIT_S, line == "brief\n"
        begun = [device for device in devices if device.begin_reading(is_brief=is_brief)]
        readings = [device.take_reading(deadline if device in begun else 0) for device in devices]
        print(json.dumps({"gpus": readings, "xids": _new_xids(events, devices)}), flush=True)


if __name__ == "__main__":
    main()
