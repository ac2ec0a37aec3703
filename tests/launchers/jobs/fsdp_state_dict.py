"""Rank 0 alone asks FSDP for the full state dict, which gathers every shard."""

import torch
import torch.distributed as dist
from common import FAULT_STEP, batches, join_group, network
from torch.distributed.fsdp import FullyShardedDataParallel


def main() -> None:
    rank = join_group()
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    for step, (batch,) in enumerate(batches()):
        model(batch).sum().backward()
        if rank == 0 and step == FAULT_STEP:
            torch.save(model.state_dict(), "model.pt")  # <- culprit
        dist.barrier()


if __name__ == "__main__":
    main()
