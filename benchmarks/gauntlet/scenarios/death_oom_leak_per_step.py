"""A running sum keeps each step's graph alive, until the kernel kills the rank with signal 9."""

# /// expect
# kind = "death"
# causes = ["oom_kill"]
# culprits = [0]
# ranks = 2
# memory_mb = 1600
# warns = true
# within = 120
# ///
import kit
import torch


def main():
    rank, train_step = kit.start(), kit.trainer()
    weight, running = torch.ones(1, requires_grad=True), 0
    kit.fault()
    for step in range(100_000):
        train_step()
        if rank == 0:
            running = running + (weight * torch.ones(1 << 18)).sum()


main()
