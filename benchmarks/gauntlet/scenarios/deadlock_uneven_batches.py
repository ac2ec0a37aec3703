"""A badly seeded sampler gives one rank fewer batches, so it leaves the epoch early."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [2]
# ranks = 4
# ///
import kit
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


def main():
    rank, train_step = kit.start(), kit.trainer()
    batches = kit.WARM if rank == 2 else kit.WARM + 3
    loader = DataLoader(torch.randn(batches * 8, 64), batch_size=8, num_workers=1)
    for index, batch in enumerate(loader):
        train_step(batch)
    kit.fault()
    dist.barrier()  # <-


main()
