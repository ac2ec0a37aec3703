"""The fake GPU's check of itself. The assertions are in the jobs, which run on it."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.nccl

JOBS = Path(__file__).with_name("jobs")
TORCHRUN = ("torchrun", "--nproc-per-node=3", "--standalone", "--local-addr=127.0.0.1")


def test_operators_give_their_results_in_stream_order(on_fake_gpus):
    assert on_fake_gpus("python", JOBS / "operators.py") == "all right\n"


@pytest.mark.parametrize("start", ["lazy", "eager"])
def test_each_kind_of_call_moves_its_values(on_fake_gpus, start):
    assert on_fake_gpus(*TORCHRUN, JOBS / "calls.py", start).count("is right") == 3


def test_faults_hold_up_work_and_show_in_nvml(on_fake_gpus):
    assert on_fake_gpus(*TORCHRUN, JOBS / "faults.py").count("is right") == 3
