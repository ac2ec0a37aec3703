"""A stall: a DataLoader worker is forked while a lock is held, and can never take it.

hangwatch run --stall-after 10 -- torchrun --nproc-per-node 2 examples/stuck_worker.py
"""

import threading

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

cache_lock = threading.Lock()


class Images(Dataset):
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> torch.Tensor:
        with cache_lock:
            return torch.randn(32)


def train() -> None:
    if dist.get_rank() == 1:  # As if a background thread were refreshing the cache just then.
        cache_lock.acquire()
    for step, batch in enumerate(DataLoader(Images(), batch_size=8, num_workers=1)):
        dist.all_reduce(batch)
        print("step", step)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
