"""A DataLoader worker raises. The line to fix is the dataset's, and the cause ends the text."""

# /// expect
# kind = "death"
# causes = ["exit"]
# culprits = [1]
# mentions = ["^.{0,240}FileNotFoundError", "000120\\.jpg"]
# wrapped = true
# ///
import kit
import torch
from torch.utils.data import DataLoader


class Images:
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        if self.rank == 1 and index == kit.WARM:
            kit.fault()
            open(f"/data/images/{index:06}.jpg").close()  # <-
        return torch.zeros(8, 64)


def main():
    rank, train_step = kit.start(), kit.trainer()
    for batch in DataLoader(Images(rank), None, num_workers=1):
        train_step(batch)


main()
