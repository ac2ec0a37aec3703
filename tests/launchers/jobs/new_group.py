"""Rank 0 alone creates a process group that the others belong to."""

import torch
import torch.distributed as dist
from common import FAULT_STEP, STEPS, join_group


def main() -> None:
    rank = join_group()
    for step in range(STEPS):
        if rank == 0 and step == FAULT_STEP:
            dist.new_group([0, 1])  # <- culprit
        dist.all_reduce(torch.ones(4))


if __name__ == "__main__":
    main()
