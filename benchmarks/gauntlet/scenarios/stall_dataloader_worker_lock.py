"""A DataLoader worker inherits a held lock through fork. The line to fix is in the worker."""

# /// expect
# kind = "stall"
# causes = ["dataloader"]
# culprits = [1]
# ///
import threading

import kit
import torch
from torch.utils.data import DataLoader, Dataset

cache_lock = threading.Lock()


class Images(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if index == kit.WARM * 8:
            if cache_lock.locked():
                kit.fault()
            with cache_lock:  # <-
                pass
        return torch.randn(64)


def main():
    rank, train_step = kit.start(), kit.trainer()
    if rank == 1:
        cache_lock.acquire()
    batches = iter(DataLoader(Images(), batch_size=8, num_workers=2))
    if rank == 1:
        cache_lock.release()
    for step, batch in enumerate(batches):
        train_step(batch)


main()
