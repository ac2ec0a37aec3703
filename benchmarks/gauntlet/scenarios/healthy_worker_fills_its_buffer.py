"""One rank's DataLoader worker computes for a long time before its first batch."""

# /// expect
# kind = "none"
# flags = ["--stall-after", "10"]
# ///
import os

import kit
import torch
from torch.utils.data import DataLoader, IterableDataset


class Shuffled(IterableDataset):
    def __iter__(self):
        if os.environ["RANK"] == "1":
            kit.compute(20)
        yield from torch.randn(160, 64)


def main():
    kit.start()
    train_step = kit.trainer()
    for batch in DataLoader(Shuffled(), batch_size=8, num_workers=1):
        train_step(batch)
    kit.finish()


main()
