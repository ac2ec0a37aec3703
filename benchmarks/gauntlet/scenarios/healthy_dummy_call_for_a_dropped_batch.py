"""One rank drops a batch and does not count it. A dummy call keeps it in step with its peers."""

# /// expect
# kind = "none"
# wrapped = true
# ///
import time

import kit
import torch
import torch.distributed as dist


def main():
    rank, step = kit.start(), 0
    for batch in torch.ones(700, 16).cumsum(0):
        time.sleep(0.05)
        if rank == 1 and batch[0] == kit.WARM:
            dist.all_reduce(torch.zeros(16))
            continue
        dist.all_reduce(batch.clone())
        step += 1
    kit.finish()


main()
