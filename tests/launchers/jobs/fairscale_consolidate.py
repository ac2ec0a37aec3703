"""Rank 0 alone consolidates the state of fairscale's sharded optimizer."""

import torch
import torch.distributed as dist
from common import FAULT_STEP, batches, join_group, network
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS


def main() -> None:
    rank = join_group()
    module = network()
    optimizer = OSS(list(module.parameters()), torch.optim.SGD, lr=0.01)
    model = ShardedDataParallel(module, optimizer)
    for step, (batch,) in enumerate(batches()):
        model(batch).sum().backward()
        optimizer.step()
        if rank == 0 and step == FAULT_STEP:
            optimizer.consolidate_state_dict()  # <- culprit
        dist.barrier()


if __name__ == "__main__":
    main()
