"""The same fault, seen by an agent beside torchrun: stacks and GPU readings only.

No slow link explains it: the barrier is under a rank check that has no call on its other side.
"""

# /// expect
# kind = "deadlock"
# culprits = [1]
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(1000):
        train_step()
        if step == kit.WARM and rank == 1:
            kit.fault()
            dist.barrier()  # <-


main()
