"""An extra call pairs up with the peers' next one. Nothing hangs, and every later sum is wrong."""

# /// expect
# kind = "desync"
# culprits = [1]
# mentions = ["(?i)steps? 1(19|20|21)"]
# wrapped = true
# ///
import time

import kit
import torch
import torch.distributed as dist


def main():
    rank = kit.start()
    for step in range(100_000):
        time.sleep(0.05)
        dist.all_reduce(torch.ones(16))
        if rank == 1 and step == kit.WARM:
            kit.fault()
            dist.all_reduce(torch.zeros(16))  # <~


main()
