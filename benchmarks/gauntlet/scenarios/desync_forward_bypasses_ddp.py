"""The loss is computed on `model.module`, so no gradient is reduced and the replicas drift apart.

After https://github.com/jingyaogong/minimind/pull/854
"""

# /// expect
# kind = "desync"
# or_culprits = [[0, 1, 2]]
# mentions = ["(?i)gradient", "\\.module|wrapper"]
# wrapped = true
# ///
import time

import kit
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main():
    kit.start()
    model = DistributedDataParallel(torch.nn.Linear(512, 512))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    kit.fault()
    for step in range(100_000):
        optimizer.zero_grad()
        loss = model.module(torch.randn(256, 512)).pow(2).mean()
        loss.backward()
        optimizer.step()
        time.sleep(0.05)
        if step % 20 == 0:
            dist.all_reduce(loss.detach())  # for the log


main()
