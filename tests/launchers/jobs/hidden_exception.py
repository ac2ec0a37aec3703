"""Rank 1 raises, and its teardown waits for the others before the traceback is printed."""

import torch
import torch.distributed as dist
from common import FAULT_STEP, STEPS, join_group


def train(rank: int) -> None:
    for step in range(STEPS):
        if rank == 1 and step == FAULT_STEP:
            raise ValueError("the batch has no labels")
        dist.all_reduce(torch.ones(4))


def main() -> None:
    rank = join_group()
    try:
        train(rank)
    finally:
        dist.barrier()  # <- culprit
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
