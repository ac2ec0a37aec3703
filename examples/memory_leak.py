"""A leak that ends in `exitcode: -9`: the running loss keeps the graph of every step.

It really uses up memory, so give it a limit:

systemd-run --user --scope -p MemoryMax=2G -p MemorySwapMax=0 \\
    hangwatch run -- torchrun --nproc-per-node 2 examples/memory_leak.py
"""

import time

import torch
import torch.distributed as dist


def train() -> None:
    model, running_loss = torch.nn.Linear(512, 1), torch.zeros(())
    for step in range(3000):
        running_loss += model(torch.randn(256, 512)).sum()
        dist.barrier()
        time.sleep(0.05)
        if step % 200 == 0:
            print("step", step)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
