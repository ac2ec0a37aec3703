"""The probe's marks compare between processes, and it tells a bypassed wrapper from a used one."""

import pytest

from support.probes import TORCH_TABLES, answer, link_to, probed
from support.programs import until

COUNTING = """
def train():
    print("ready", flush=True)
    while True:
        for step in range(1000, 1003):
            group.sequence = step + int(os.environ["MORE"]); time.sleep(0.5)
train()
"""
TRAINING = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
class Net(torch.nn.Linear):
    def forward(self, batch): return super().forward(batch).tanh()
wrapper = torch.nn.parallel.DistributedDataParallel(Net(512, 512))
other = torch.nn.Conv1d(256, 256, 1)
batch = torch.randn(256, 512, requires_grad=True)
{before}
print("ready", flush=True)
while True:
    {model}(batch).sum().backward()
"""
AVERAGERS = "from torch.distributed.algorithms.model_averaging import averagers"


def follow(child):
    link = link_to(child.pid)
    link.follow()
    return link


def test_two_processes_at_one_step_and_line_leave_one_key(start):
    links = [follow(start(TORCH_TABLES + COUNTING, env=probed(MORE=more))) for more in "07"]

    def differences():
        first, second = ({key: n for key, n, _ in link.facts.marks.taken} for link in links)
        found = [second[key] - first[key] for key in first.keys() & second.keys()]
        return len(found) >= 3 and found

    assert sorted(until(differences))[1] == 7
    assert dict(links[0].facts.marks.steps).keys() == {"step"}


@pytest.mark.parametrize(
    ("before", "model", "is_bypassed"),
    [
        ("", "wrapper.module", True),
        ("", "other", False),
        ("with wrapper.no_sync(): wrapper(batch)", "wrapper.module", False),
        (AVERAGERS, "wrapper.module", True),
        (f"{AVERAGERS}; averager = averagers.PeriodicModelAverager(9)", "wrapper.module", False),
    ],
)
def test_a_record_names_the_line_that_bypasses_a_wrapper(start, before, model, is_bypassed):
    link = follow(start(TRAINING.format(before=before, model=model), env=probed()))
    until(lambda: link.facts.trains_unwrapped)
    if is_bypassed:
        assert until(lambda: answer(link).record.bypass)[0].function == "<module>"
    else:
        assert not answer(link).record.bypass
