"""The middle stage of a pipeline receives once too often, so every stage waits on a neighbour."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [1]
# or_culprits = [[0, 1], [0, 1, 2]]
# ///
import time

import kit
import torch
import torch.distributed as dist


def main():
    rank, activations = kit.start(), torch.zeros(64)
    for step in range(10_000):
        if rank > 0:
            dist.recv(activations, src=rank - 1)
        if step == kit.WARM and rank == 1:
            kit.fault()
            dist.recv(activations, src=0)
        time.sleep(0.02)
        if rank < 2:
            dist.send(activations, dst=rank + 1)
        dist.barrier()


main()
