"""A decoder crashes in a DataLoader worker, and the rank dies of that."""

# /// expect
# kind = "death"
# causes = ["signal"]
# culprits = [2]
# within = 15
# ///
import ctypes
import os

import kit
import torch
from torch.utils.data import DataLoader, Dataset


class Videos(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if index == 600 and os.environ["RANK"] == "2":
            kit.fault()
            ctypes.string_at(0)
        return torch.randn(64)


def main():
    kit.start()
    train_step = kit.trainer()
    for batch in DataLoader(Videos(), batch_size=8, num_workers=1):
        train_step(batch)


main()
