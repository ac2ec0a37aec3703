"""Rank 0 computes alone for 45 s while the others wait: asymmetric, and fine."""

# /// expect
# kind = "none"
# ///
import kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(kit.WARM):
        train_step()
    if rank == 0:
        kit.compute(45)
    dist.barrier()
    kit.finish()


main()
