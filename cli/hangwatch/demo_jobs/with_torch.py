"""DDP training in which only the rank with a bad batch waits for the others to log its loss."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def log_spike(loss: torch.Tensor) -> None:
    dist.barrier()
    print("loss spike:", loss.item())


def train(rank: int) -> None:
    model = DistributedDataParallel(torch.nn.Linear(32, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for step in range(10_000):
        batch = torch.randn(16, 32) * (100 if (rank, step) == (1, 60) else 1)
        loss = model(batch).square().mean()
        if loss > 100:
            log_spike(loss.detach())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.05)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(dist.get_rank())
