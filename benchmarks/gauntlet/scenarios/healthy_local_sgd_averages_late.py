"""The ranks train `model.module` apart, and torch's averager first joins them after 45 s."""

# /// expect
# kind = "none"
# wrapped = true
# ///
import time

import kit
import torch
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel


def main():
    kit.start()
    model = DistributedDataParallel(torch.nn.Linear(512, 512))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    averager = PeriodicModelAverager(period=100, warmup_steps=800)
    for step in range(820):
        optimizer.zero_grad()
        model.module(torch.randn(256, 512)).pow(2).mean().backward()
        optimizer.step()
        averager.average_parameters(model.parameters())
        time.sleep(0.05)
    kit.finish()


main()
