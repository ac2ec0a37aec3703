"""Pipeline stages are always in different calls, and each takes 12 s."""

# /// expect
# kind = "none"
# ///
import kit
import torch
import torch.distributed as dist


def main():
    rank, activations = kit.start(), torch.zeros(64)
    if rank > 0:
        dist.recv(activations, src=rank - 1)
    kit.compute(12)
    if rank < 2:
        dist.send(activations, dst=rank + 1)
    kit.finish()


main()
