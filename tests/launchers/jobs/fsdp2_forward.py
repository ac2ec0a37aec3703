"""Rank 0 alone evaluates a model that `fully_shard` has sharded."""

import torch
import torch.distributed as dist
from common import FAULT_STEP, batches, join_group, network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main() -> None:
    rank = join_group()
    model = network()
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    for step, (batch,) in enumerate(batches()):
        model(batch).sum().backward()
        if rank == 0 and step == FAULT_STEP:
            with torch.no_grad():
                model(batch)  # <- culprit
        dist.barrier()


if __name__ == "__main__":
    main()
