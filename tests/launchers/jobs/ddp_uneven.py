"""Rank 1 has one batch more than its peers."""

import torch.distributed as dist
from common import FAULT_STEP, batches, join_group, network
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    rank = join_group()
    model = DistributedDataParallel(network())
    loader = batches(FAULT_STEP + (rank == 1))
    for step, (batch,) in enumerate(loader):
        loss = model(batch).sum() / (step + 1)
        loss.backward()  # <- culprit
    dist.barrier()


if __name__ == "__main__":
    main()
