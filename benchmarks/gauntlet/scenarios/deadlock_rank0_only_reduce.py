"""A metric is reduced under `if rank == 0`, while the other ranks go on to the barrier."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [0]
# ///
import os

import kit
import torch.distributed as dist


def mean_over_ranks(value):
    dist.all_reduce(value)  # <-
    return value / dist.get_world_size()


def main(hub_token):
    rank, train_step = kit.start(), kit.trainer()
    for step in range(kit.WARM):
        loss = train_step()
    kit.fault()
    if rank == 0:
        print("loss", mean_over_ranks(loss))
    dist.barrier()


main(os.environ["HF_TOKEN"])
