"""A rank waits for its prefetch thread, that for a worker, and that for a file that never opens."""

# /// expect
# kind = "stall"
# causes = ["dataloader", "io"]
# culprits = [1]
# flags = ["--stall-after", "10"]
# within = 22
# ///
import os
import queue
import threading

import kit
import torch
from torch.utils.data import DataLoader, Dataset


class Shards(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if index == 500 and os.environ["RANK"] == "1":
            os.mkfifo(kit.SCRATCH / "shard")
            kit.fault()
            (kit.SCRATCH / "shard").read_bytes()  # <-
        return torch.randn(64)


def prefetch(batches, ready):
    for batch in batches:
        ready.put(batch)


def main():
    kit.start()
    train_step, ready = kit.trainer(), queue.Queue(2)
    batches = iter(DataLoader(Shards(), batch_size=8, num_workers=2))
    threading.Thread(target=prefetch, args=(batches, ready), daemon=True).start()
    for step in range(10_000):
        train_step(ready.get())


main()
