"""A worker's cache grows until it is killed. The launcher only reports that its rank exited
with 1.
"""

# /// expect
# kind = "death"
# causes = ["oom_kill"]
# culprits = [1]
# ranks = 2
# memory_mb = 1600
# warns = true
# within = 120
# ///
import kit
import torch
from torch.utils.data import DataLoader, Dataset


class Faces(Dataset):
    def __init__(self, cached_bytes):
        self.cached_bytes, self.cache = cached_bytes, {}

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        self.cache[index] = b"x" * self.cached_bytes
        return torch.randn(64)


def main():
    rank, train_step = kit.start(), kit.trainer()
    kit.fault()
    for batch in DataLoader(Faces(1 << 17 if rank == 1 else 1), batch_size=8, num_workers=1):
        train_step(batch)


main()
