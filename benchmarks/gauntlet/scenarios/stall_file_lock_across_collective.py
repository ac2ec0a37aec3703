"""Rank 0 holds a file lock through a barrier that the others cannot reach without the lock."""

# /// expect
# kind = "stall"
# causes = ["lock"]
# culprits = [1, 2]
# flags = ["--stall-after", "10"]
# within = 22
# ///
import fcntl
import time

import kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(60):
        train_step()
    time.sleep(0.5 * bool(rank))
    with open(kit.SCRATCH / "cache.lock", "w") as lock:
        kit.fault()
        fcntl.flock(lock, fcntl.LOCK_EX)  # <-
        dist.barrier()


main()
