"""Rank 0 runs a 45 s kernel. Every stack is frozen on the same line, and nothing is wrong."""

# /// expect
# kind = "none"
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, loss = kit.start(), kit.ones(1)
    for step in range(kit.WARM + 20):
        kit.kernel(45 if step == kit.WARM and rank == 0 else 0.1)
        dist.all_reduce(loss)
        loss.item()
    kit.finish()


main()
