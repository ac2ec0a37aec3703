"""Some of the gauntlet's GPU scenarios, run live and scored. tests/replay has all of them."""

import signal
import subprocess
import sys

import pytest

from support.paths import ROOT

pytestmark = [pytest.mark.nccl, pytest.mark.timeout(300)]

GAUNTLET = ROOT / "benchmarks/gauntlet"
LIVE = [
    # Each framework, hung.
    "nccl_extra_batch",
    "nccl_fsdp2_layer_skipped",
    "nccl_tensor_parallel_read_on_rank0",
    "nccl_pipeline_first_stage_runs_out",
    "nccl_lightning_one_gpu_idle",
    "nccl_accelerate_gathers_on_main",
    # Plain calls, and the making of a communicator.
    "nccl_extra_barrier",
    "nccl_extra_barrier_no_probe",
    "nccl_both_receive",
    "nccl_subgroup_first_used_by_one_rank",
    # No deadlock.
    "nccl_slow_host",
    "gpu_link_down",
    "nccl_healthy_lightning",
    "nccl_healthy_pipeline",
    "nccl_healthy_late_to_new_group",
]


@pytest.mark.parametrize("name", LIVE)
def test_a_live_job_gets_its_verdict(name):
    command = [sys.executable, GAUNTLET / "run", GAUNTLET / f"scenarios/{name}.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as gauntlet:
        try:
            output = gauntlet.communicate()[0]
        finally:
            gauntlet.send_signal(signal.SIGINT)  # After a timeout, this makes it end its job.
    assert (gauntlet.returncode, output.split()[:2]) == (0, ["ok", name]), output
