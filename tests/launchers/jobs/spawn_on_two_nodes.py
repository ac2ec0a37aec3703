"""mp.spawn on each of two nodes, with the address and the ranks known to the script alone."""

import sys

import torch
import torch.distributed as dist
from common import FAULT_STEP, STEPS, announce

PER_NODE = 2


def train(index: int, node: int, master: str) -> None:
    rank, world_size = node * PER_NODE + index, 2 * PER_NODE
    dist.init_process_group("gloo", f"tcp://{master}:29500", rank=rank, world_size=world_size)
    announce(rank)
    for step in range(STEPS):
        if rank == 3 and step == FAULT_STEP:
            dist.barrier()  # <- culprit
        dist.all_reduce(torch.ones(4))


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (int(sys.argv[1]), sys.argv[2]), nprocs=PER_NODE)
