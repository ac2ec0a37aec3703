"""A DataLoader worker never returns, and the pin-memory thread waits for it."""

# /// expect
# kind = "stall"
# causes = ["dataloader"]
# culprits = [1]
# wrapped = true
# gpu = true
# ///
import time

import cudakit as kit
import torch
from torch.utils.data import DataLoader


class Batches:
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == kit.WARM and self.rank == 1:
            kit.fault()
            time.sleep(3600)  # <-
        return torch.randn(16, 64)


def main():
    rank, train_step = kit.start(), kit.trainer()
    for batch in DataLoader(Batches(rank), None, num_workers=1, pin_memory=True):
        train_step(batch)


main()
