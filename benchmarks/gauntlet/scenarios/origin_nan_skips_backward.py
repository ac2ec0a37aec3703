"""One rank skips a batch whose loss is NaN. The job hangs at the end of an early epoch."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# mentions = ["(?i)skip"]
# wrapped = true
# ///
import time

import kit
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main():
    rank = kit.start()
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(100):
        for step in range(20):
            time.sleep(0.1)
            loss = model(torch.randn(4, 8)).mean()
            if rank == 1 and (epoch, step) == (2, 7):
                kit.fault()
                loss = loss * float("nan")
            if not torch.isfinite(loss):  # <~
                continue  # <~
            optimizer.zero_grad()
            loss.backward()  # <~
            optimizer.step()
        dist.barrier()


main()
