"""The commands with which a user tries hangwatch, beside a CUDA build of torch and three GPUs."""

import re

import pytest

pytestmark = pytest.mark.nccl


def test_the_demo_reports_its_deadlock(on_fake_gpus):
    assert re.search("^DEADLOCK ", on_fake_gpus("hangwatch", "demo"), re.MULTILINE)


@pytest.mark.timeout(400)
def test_selftest_passes_on_nccl(on_fake_gpus):
    assert re.search(r"\b(\d+) of \1 right on nccl", on_fake_gpus("hangwatch", "selftest"))
