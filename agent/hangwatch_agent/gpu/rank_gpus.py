"""The GPUs of one rank."""

import contextlib
import re

from hangwatch_agent import procfs
from hangwatch_agent.discovery.roles import Role, info
from hangwatch_agent.gpu.assignment import Assignment, Claim, assign
from hangwatch_agent.tools import Tools
from hangwatch_proto import watch_pb2 as pb

_DEVICE = re.compile(r"/dev/(?:nvidia\d+|nvidia-uvm|kfd|accel/)")


class RankGpus:
    def __init__(self, role: Role, tools: Tools) -> None:
        self.assignments: list[Assignment] = []
        self._role, self._tools = role, tools
        self._pids = frozenset([role.entry.pid])
        self._has_device_open = self._has_driver_loaded = False
        self._looked_at = 0.0

    def update(self, known_pids: set[int], now: float) -> None:
        gpus = self._tools.gpus.gpus
        if not self.assignments and now - self._looked_at > min(
            30, (now - self._role.entry.seen_at) / 4
        ):
            self._looked_at = now
            with contextlib.suppress(OSError):
                self._tools.readers.read(self, self._look)
        claim = Claim(
            self._pids,
            self._role.local_rank,
            info(self._role.entry).environment.get("CUDA_VISIBLE_DEVICES"),
            self._has_device_open or self._has_driver_loaded,
        )
        # A lost GPU no longer lists its processes, and that is when its owner matters most.
        if not any(gpus[index].reading.processes is None for index, _ in self.assignments):
            self.assignments = assign(claim, gpus, known_pids)

    @property
    def active_at(self) -> float:
        gpus = self._tools.gpus.gpus
        return max((gpus[i].active_at for i, shared in self.assignments if not shared), default=0.0)

    def is_active(self, now: float) -> bool:
        return self.active_at > now - 0.9

    @property
    def is_stuck(self) -> bool:
        return any(picture in (pb.Gpu.SPINNING, pb.Gpu.LOST) for picture in self._pictures())

    @property
    def hides_work(self) -> bool:
        """A rank that waits for its GPU burns a core, so its CPU time says nothing."""
        return self._is_unreadable or any(picture != pb.Gpu.IDLE for picture in self._pictures())

    def fill(self, message: pb.Rank) -> None:
        for index, shared in self.assignments:
            self._tools.gpus.gpus[index].fill(message.gpus.add(), shared=shared)
        if self._is_unreadable:
            message.gpus.add(error=self._tools.gpus.error or "NVML does not list this GPU")

    @property
    def _is_unreadable(self) -> bool:
        return self._has_device_open and not self._tools.gpus.gpus

    def _pictures(self) -> list[pb.Gpu.Picture]:
        return [self._tools.gpus.gpus[index].picture for index, _ in self.assignments]

    def _look(self) -> None:
        pid = self._role.entry.pid
        self._pids = frozenset([pid, *procfs.status_numbers(pid, "NSpid")])
        self._has_device_open = any(map(_DEVICE.match, procfs.descriptors(pid).values()))
        if self._tools.gpus.gpus and not self._has_device_open:
            self._has_driver_loaded = "/libcuda.so" in procfs.read_text(f"/proc/{pid}/maps")
