"""The real pynvml, in the real reader process, against the fake GPU's NVML."""

import ctypes.util
import os
import signal
import time

import psutil
import pytest

from hangwatch_agent.gpu.assignment import AssignedGpu
from hangwatch_agent.gpu.monitor import GpuMonitor
from hangwatch_agent.linux.kernel_log import KernelLog
from hangwatch_agent.transport.heartbeat import write_gpu
from hangwatch_proto import watch_pb2 as pb
from support import simulated_nvml
from support.nodes import ASLEEP, WatchedNode
from support.programs import until
from support.simulated_nvml import COMPUTING, IDLE, LOST, SPINNING, SimulatedNvml


class Bench:
    """A monitor of two GPUs, whose clock moves only when told."""

    def __init__(self, nvml):
        self.nvml, self.now, self.log = nvml, 1000.0, KernelLog("/dev/null")
        self.monitor = GpuMonitor(self.log, lambda: self.now)

    def read(self, after_s=1, wait_s=20):
        self.now += after_s
        self.monitor.poll(wait_s)
        return self.gpu(0) if self.monitor.gpus else None

    def gpu(self, index):
        message = pb.Gpu()
        write_gpu(message, AssignedGpu.of(self.monitor.gpus[index], shared=False))
        return message


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return simulated_nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def bench(library, tmp_path, monkeypatch):
    bench = Bench(SimulatedNvml(library, tmp_path / "readings", count=2))
    for name, value in bench.nvml.environment.items():
        monkeypatch.setenv(name, value)
    yield bench
    bench.monitor.close()


def test_every_reading_arrives_in_its_unit(bench):
    not_available = (1 << 64) - 1
    bench.nvml.set(1, **COMPUTING, processes=(41, 5 << 30, 42, not_available), nvlink_kib=(3, 4))
    bench.read()
    gpu, reading = bench.gpu(1), bench.monitor.gpus[1].reading
    assert (gpu.index, gpu.uuid, gpu.error) == (1, "GPU-00000000-0000-0000-0000-000000000001", "")
    assert (gpu.utilization_percent, gpu.memory_utilization_percent) == (98, 45)
    assert (gpu.power_watts, gpu.power_limit_watts) == (330, 400)
    assert (gpu.memory_used_bytes, gpu.memory_total_bytes) == (1 << 30, 40 << 30)
    assert (reading.processes, reading.nvlink_bytes) == ({41: 5 << 30, 42: 0}, 7 << 10)


def test_a_brief_reading_renews_the_load_and_keeps_the_rest(bench):
    bench.nvml.set(0, processes=(41, 5 << 30))
    bench.monitor.poll(20, is_brief=True)
    bench.nvml.set(0, **COMPUTING, processes=(42, 1 << 30), memory=(9 << 30, 40 << 30))
    bench.monitor.poll(20, is_brief=True)
    gpu = bench.gpu(0)
    assert (gpu.picture, gpu.power_watts, gpu.memory_used_bytes) == (pb.Gpu.COMPUTING, 330, 1 << 30)
    assert bench.monitor.gpus[0].reading.processes == {41: 5 << 30}
    assert bench.read().memory_used_bytes == 9 << 30
    bench.nvml.set(0, **LOST)
    bench.monitor.poll(20, is_brief=True)
    assert (bench.gpu(0).picture, bench.monitor.gpus[0].reading.processes) == (pb.Gpu.LOST, None)


def test_the_activity_follows_the_gpu(bench):
    for readings, activity in [
        (IDLE, pb.Gpu.IDLE),
        (COMPUTING, pb.Gpu.COMPUTING),
        (SPINNING, pb.Gpu.SPINNING),
    ]:
        bench.nvml.set(0, **readings)
        gpu = bench.read()
        assert (gpu.picture, gpu.picture_since) == (activity, bench.now)
    assert gpu.active_at == bench.now - 1


def test_noise_does_not_interrupt_a_spin(bench):
    for busy, memory, watts in [(100, 0, 86), (97, 1, 92), (100, 2, 81), (88, 0, 95), (99, 1, 84)]:
        bench.nvml.set(0, utilization=(busy, memory), watts=watts)
        gpu = bench.read()
    assert (gpu.picture, gpu.picture_since, gpu.active_at) == (pb.Gpu.SPINNING, 1001, 0)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"utilization": None}, "as under MIG"),
        ({"utilization": (4_000_000_000, 7), "watts": 4_000_000}, "impossible utilization"),
        ({"error": 999}, "Unknown Error"),
    ],
)
def test_a_gpu_without_utilization_is_unread_and_not_idle(bench, fault, reason):
    bench.read()
    bench.nvml.set(0, **fault)
    gpu = bench.read()
    assert gpu.picture == pb.Gpu.NO_READING
    assert reason in gpu.error
    assert not gpu.HasField("utilization_percent")
    assert gpu.power_watts < 100
    assert bench.gpu(1).picture == pb.Gpu.IDLE


def test_a_lost_gpu_keeps_its_name_and_its_xid(bench):
    bench.read()
    bench.nvml.set(0, **LOST)
    bench.nvml.raise_xid(0, 79)
    gpu = bench.read()
    assert (gpu.picture, gpu.error) == (pb.Gpu.LOST, "GPU is lost")
    assert [xid.code for xid in gpu.xids] == [79]
    assert (bench.gpu(1).picture, len(bench.gpu(1).xids)) == (pb.Gpu.IDLE, 0)
    bench.monitor.close()
    gpu = bench.read(after_s=10)
    assert (gpu.picture, gpu.uuid) == (pb.Gpu.LOST, "GPU-00000000-0000-0000-0000-000000000000")


def test_a_gpu_lost_before_the_start_leaves_the_others_readable(bench):
    bench.nvml.set(0, **LOST)
    assert bench.read().picture == pb.Gpu.LOST
    assert bench.gpu(1).picture == pb.Gpu.IDLE


def test_a_logged_xid_goes_to_its_gpu_once(bench):
    bench.now = time.monotonic() - 1
    bench.nvml.raise_xid(1, 48)
    for code in (48, 63):
        stamp = int(time.monotonic() * 1e6)
        bench.log.take(f"4,1,{stamp},-;NVRM: Xid (PCI:0000:3c:00): {code}, pid=1, name=python\n")
    assert not bench.read().xids
    assert [xid.code for xid in bench.gpu(1).xids] == [48, 63]


def test_only_bulk_nvlink_traffic_is_activity(bench):
    bench.nvml.set(0, **SPINNING, nvlink_kib=(9_000_000, 9_000_000))
    assert bench.read().active_at == 0
    bench.nvml.set(0, nvlink_kib=(9_000_004, 9_000_004))
    assert bench.read().active_at == 0
    bench.nvml.set(0, error=999)
    bench.read()
    bench.nvml.set(0, error=None)
    assert bench.read().active_at == 0
    bench.nvml.set(0, nvlink_kib=(9_500_000, 9_000_004))
    assert bench.read().active_at == bench.now


def test_a_slow_call_is_picked_up_later(bench):
    bench.read()
    bench.nvml.set(0, hang=True)
    assert bench.read(wait_s=0.01).picture == pb.Gpu.IDLE
    bench.nvml.set(0, hang=None, **COMPUTING)
    until(lambda: bench.read().picture == pb.Gpu.COMPUTING)


def test_a_call_that_hangs_on_one_gpu_costs_only_that_gpu(bench):
    bench.read()
    bench.nvml.set(1, hang=True)
    bench.nvml.set(0, **SPINNING)
    for _ in range(3):
        bench.read(after_s=3)
    assert (bench.gpu(1).picture, bench.gpu(1).error) == (pb.Gpu.NO_READING, "NVML does not answer")
    assert bench.gpu(0).picture == pb.Gpu.SPINNING
    bench.nvml.set(1, hang=None)
    until(lambda: bench.read() and bench.gpu(1).picture == pb.Gpu.IDLE)


@pytest.mark.parametrize(("failing", "activity"), [([0], pb.Gpu.LOST), ([0, 1], pb.Gpu.NO_READING)])
def test_a_lasting_unknown_error_is_a_lost_gpu_unless_all_give_it(bench, failing, activity):
    bench.read()
    for index in failing:
        bench.nvml.set(index, error=999)
    assert [bench.read().picture for _ in range(3)] == [pb.Gpu.NO_READING] * 2 + [activity]


def test_a_hung_library_blanks_the_readings_until_a_new_reader_works(bench, caplog):
    bench.nvml.set(0, **SPINNING)
    bench.read()
    bench.nvml.set(None, hang=True)
    for _ in range(4):
        gpu = bench.read(after_s=11, wait_s=0.01)
    assert (gpu.picture, gpu.error) == (pb.Gpu.NO_READING, "NVML does not answer")
    assert caplog.text.count("NVML does not answer") == 1
    bench.nvml.set(None, hang=None)
    until(lambda: bench.read().picture == pb.Gpu.SPINNING)


@pytest.mark.parametrize(
    ("fault", "reason"), [("crash", "NVML crashed"), ("babble", "NVML gave junk")]
)
def test_a_broken_reader_is_replaced(bench, fault, reason):
    bench.read()
    bench.nvml.set(0, **{fault: True})
    gpu = bench.read()
    assert (gpu.picture, gpu.error) == (pb.Gpu.NO_READING, reason)
    bench.nvml.set(0, **{fault: None})
    until(lambda: bench.read().picture == pb.Gpu.IDLE)
    assert bench.monitor.error == ""


def test_a_driver_that_loads_late_is_found(bench):
    bench.nvml.set(None, error=9)
    bench.read()
    assert (bench.monitor.error, bench.monitor.absent) == ("NVML: Driver Not Loaded", False)
    bench.nvml.set(None, error=None)
    assert bench.read(after_s=61).picture == pb.Gpu.IDLE


def test_a_machine_without_nvml_is_not_warned_about(bench, monkeypatch, caplog):
    monkeypatch.delenv("LD_LIBRARY_PATH")
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has a real NVML")
    assert bench.read() is None
    assert bench.monitor.absent
    assert not caplog.text


def readers():
    children = (child for child in psutil.Process().children() if child.status() != "zombie")
    return [child for child in children if "nvml.py" in "".join(child.cmdline())]


def test_nvml_is_open_only_while_a_job_runs(bench, tmp_path):
    with WatchedNode(tmp_path) as watched:
        for _ in range(2):
            rank = watched.start(ASLEEP)
            watched.until(readers)
            os.kill(rank.pid, signal.SIGKILL)
            watched.until(lambda: not readers())


def test_the_next_job_does_not_inherit_a_gpus_errors(bench):
    bench.read()
    bench.nvml.raise_xid(0, 79)
    assert bench.read().xids
    bench.monitor.release()
    bench.nvml.set(None, xids=())
    until(lambda: bench.read().picture == pb.Gpu.IDLE)
    assert not bench.gpu(0).xids
