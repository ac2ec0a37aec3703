"""One rank walks its process groups in another order. All stacks are the same; the records
differ.
"""

# /// expect
# kind = "deadlock"
# causes = ["mismatched_call"]
# culprits = [1]
# wrapped = true
# ///
import time

import kit
import torch
import torch.distributed as dist


def main():
    rank, gradient = kit.start(), torch.zeros(64)
    groups = [dist.new_group(), dist.new_group()]
    for step in range(10_000):
        time.sleep(0.05)
        if step == kit.WARM and rank == 1:
            kit.fault()
            groups.reverse()
        for group in groups:
            dist.all_reduce(gradient, group=group)  # <-


main()
