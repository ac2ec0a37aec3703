"""What the hanging jobs share. Runs on Python 3.8 and torch 1.x too."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

FAULT_STEP = 5
STEPS = 40


def announce(rank: int) -> None:
    """Say which process this rank is, so that a test knows it without asking hangwatch."""
    os.write(1, f"\nrank {rank} is pid {os.getpid()}\n".encode())


def join_group() -> int:
    dist.init_process_group("gloo")
    announce(dist.get_rank())
    return dist.get_rank()


def batches(count: int = STEPS) -> DataLoader[tuple[torch.Tensor, ...]]:
    return DataLoader(TensorDataset(torch.randn(count * 4, 8)), batch_size=4)


def network() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
