"""Rank 1 forks its DataLoader worker while a lock is held. The worker's copy stays locked."""

import contextlib
import threading

import torch
import torch.distributed as dist
from common import STEPS, join_group
from torch.utils.data import DataLoader, Dataset

cache_lock = threading.Lock()


class Samples(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return STEPS

    def __getitem__(self, index: int) -> torch.Tensor:
        with cache_lock:  # <- culprit
            return torch.ones(8)


def main() -> None:
    rank = join_group()
    with cache_lock if rank == 1 else contextlib.nullcontext():
        loader = iter(DataLoader(Samples(), num_workers=1, multiprocessing_context="fork"))
    for batch in loader:
        dist.all_reduce(batch)


if __name__ == "__main__":
    main()
