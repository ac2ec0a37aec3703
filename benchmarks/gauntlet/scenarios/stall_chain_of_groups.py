"""Rank 3 holds up rank 2 in their pair, which holds up 0 and 1. Two ranks are odd; one is to
blame.
"""

# /// expect
# kind = "stall"
# causes = ["lock"]
# culprits = [3]
# ranks = 4
# ///
import queue
import time

import kit
import torch
import torch.distributed as dist


def main():
    rank, shard, prefetched = kit.start(), torch.ones(64), queue.Queue()
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    for step in range(10_000):
        if step == kit.WARM and rank == 3:
            kit.fault()
            prefetched.get()  # <-
        dist.all_reduce(shard, dist.ReduceOp.MAX, group=pair)
        time.sleep(0.05)
        dist.barrier()


main()
