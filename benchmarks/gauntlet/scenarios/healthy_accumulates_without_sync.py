"""Each rank takes its own number of micro-batches under `no_sync`, and counts them as its steps."""

# /// expect
# kind = "none"
# wrapped = true
# ///
import time

import kit
import torch
from torch.nn.parallel import DistributedDataParallel


def main():
    rank, step = kit.start(), 0
    model = DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for update in range(150):
        pieces = 3 + (update + rank) % 4
        for _ in range(pieces):
            with model.no_sync():
                model(torch.randn(8, 64)).pow(2).mean().backward()
            time.sleep(0.3 / pieces)
            step += 1
        model(torch.randn(8, 64)).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    kit.finish()


main()
