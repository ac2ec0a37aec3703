"""Rank 0 evaluates through the DDP wrapper, which broadcasts the model's buffers."""

import torch
import torch.distributed as dist
from common import FAULT_STEP, batches, join_group, network
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    rank = join_group()
    model = DistributedDataParallel(torch.nn.Sequential(torch.nn.BatchNorm1d(8), network()))
    for step, (batch,) in enumerate(batches()):
        model(batch).sum().backward()
        if rank == 0 and step == FAULT_STEP:
            with torch.no_grad():
                model(batch)  # <- culprit
        dist.barrier()


if __name__ == "__main__":
    main()
