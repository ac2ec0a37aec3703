"""What the GPU scenarios share: a small job on NCCL, GPU work, and faults of the hardware.

GAUNTLET_BACKEND names another backend than `nccl`, such as `nccl-lazy`.
"""

import ctypes
import math
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from kit import SCRATCH, fault, finish  # noqa: F401
from torch.nn.parallel import DistributedDataParallel

WARM = 60  # healthy steps before a fault: about seven seconds


def start(eager=False, timeout_s=600):
    """Join the job and return the rank. With `eager`, communicators are made at once."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group(
        os.environ.get("GAUNTLET_BACKEND", "nccl"),
        timeout=timedelta(seconds=timeout_s),
        device_id=device if eager else None,
    )
    return dist.get_rank()


def kernel(seconds):
    """Queue GPU work, and return at once."""
    torch.cuda._sleep(int(seconds * 1e9))


def ones(count=2):
    return torch.ones(count, device="cuda")


def network():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8)).cuda()


def sharded(model):
    """Shard the model and each of its children with FSDP2."""
    from torch.distributed.fsdp import fully_shard

    for module in (*model.children(), model):
        fully_shard(module)
    return model


def trainer(model=None, waits=True):
    """Return a function that takes one step. Unless it waits, the host runs ahead of the GPU."""
    model = model or DistributedDataParallel(network(), device_ids=[torch.cuda.current_device()])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train_step(batch=None):
        optimizer.zero_grad()
        kernel(0.1)
        batch = torch.randn(16, 64) if batch is None else batch
        loss = model(batch.cuda(non_blocking=True)).square().mean()
        loss.backward()
        optimizer.step()
        if waits:
            loss.item()

    return train_step


# Faults of the hardware. Only the fake GPUs have these.


def flap_link(seconds):
    """Hold back all NCCL traffic of the node for this long."""
    ctypes.CDLL(None).fakecuda_drop_link(ctypes.c_double(seconds))


def cut_link():
    """Hold back all NCCL traffic of the node for ever."""
    flap_link(math.inf)


def lose_gpu():
    """Make this rank's GPU fall off the bus: it finishes nothing, and NVML calls it lost."""
    ctypes.CDLL(None).fakecuda_lose_gpu()


def overheat_gpu():
    """Lower the clock of this rank's GPU from 1980 to 1200 MHz, which slows its kernels."""
    ctypes.CDLL(None).fakecuda_overheat_gpu()
