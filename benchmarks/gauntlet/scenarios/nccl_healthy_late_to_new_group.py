"""One rank comes 15 s late to the first call on a new group, and its peers wait for it."""

# /// expect
# kind = "none"
# gpu = true
# wrapped = true
# ///
import time

import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    evaluation = dist.new_group()
    for step in range(kit.WARM + 20):
        train_step()
        if step == kit.WARM:
            if rank == 1:
                time.sleep(15)
            dist.all_reduce(kit.ones(), group=evaluation)
    kit.finish()


main()
