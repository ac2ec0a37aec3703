"""A small training job for GPUs, in which rank 1 goes wrong at step 4 as the argument says.

It needs three ranks under torchrun, and four for the faults that are in a subgroup.
"""

import argparse
import os
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

STEPS, FAULTY_STEP, FAULTY_RANK = 8, 4, 1
parser = argparse.ArgumentParser()
parser.add_argument("fault")
parser.add_argument("--backend", default="nccl")
parser.add_argument("--fsdp", action="store_true", help="FSDP2 instead of DDP")
parser.add_argument("--no-item", action="store_true", help="never wait for the GPU in the loop")
parser.add_argument("--timeout", type=int, default=4, help="in seconds")
options = parser.parse_args()

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cpu" if options.backend == "gloo" else f"cuda:{rank}")
timeout = timedelta(seconds=options.timeout)


def strikes(fault, step, on_rank=FAULTY_RANK):
    return (options.fault, step, rank) == (fault, FAULTY_STEP, on_rank)


def build_model():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8)).to(device)
    if not options.fsdp:
        return torch.nn.parallel.DistributedDataParallel(model)
    for module in (*model, model):
        torch.distributed.fsdp.fully_shard(module)
    return model


def train():
    model = build_model()
    has_groups = options.fault == "wrong_order"
    groups = [dist.new_group(timeout=timeout) for _ in range(2 * has_groups)]
    batches = FAULTY_STEP + (rank == FAULTY_RANK) if options.fault == "extra_batch" else STEPS
    for step in range(batches):
        if strikes("sleeps", step):
            time.sleep(3600)
        if strikes("raises", step):
            raise ValueError("bad batch")
        model(torch.ones(16, 64, device=device)).square().mean().backward()
        if strikes("extra_barrier", step):
            dist.barrier()
        for group in groups[::-1] if strikes("wrong_order", step) else groups:
            dist.all_reduce(torch.ones(8, device=device), group=group)
        metrics = torch.ones(3 if strikes("other_size", step) else 2, device=device)
        if not strikes("skipped", step):
            dist.all_reduce(metrics)
        if not options.no_item:
            metrics[0].item()


def exchange(data):
    """Ranks 0 and 1 take turns to send, until both receive first."""
    for step in range(STEPS):
        if rank == 0:
            dist.recv(data, 1)
            dist.send(data, 1)
        elif rank == 1:
            if not strikes("both_receive", step):
                dist.send(data, 0)
            dist.recv(data, 0)
        dist.all_reduce(data)
        data[0].item()


def exchange_in_batches(data):
    """Ranks 0 and 1 each send and receive in one batch, until neither sends."""
    for step in range(STEPS):
        if rank < 2:
            batch = [dist.P2POp(dist.irecv, torch.empty_like(data), 1 - rank)]
            if step != FAULTY_STEP:
                batch.append(dist.P2POp(dist.isend, data, 1 - rank))
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        dist.all_reduce(data)
        data[0].item()


def reduce_in_pairs(data):
    """Ranks 2 and 3 are ranks 0 and 1 of their group, and it is rank 3 that goes wrong."""
    pairs = [dist.new_group(ranks, timeout=timeout) for ranks in ([0, 1], [2, 3])]
    for step in range(STEPS):
        if strikes("subgroup_sleeps", step, on_rank=3):
            time.sleep(3600)
        if not strikes("subgroup_skipped", step, on_rank=3):
            dist.all_reduce(data, group=pairs[rank // 2])
        dist.all_reduce(data)
        data[0].item()


def receive_early(data):
    """Rank 1 starts a receive that rank 0 answers after the next all_reduce, and then sleeps."""
    for step in range(STEPS):
        work = dist.irecv(torch.empty_like(data), 0) if rank == 1 else None
        if strikes("sleeps_after_irecv", step):
            time.sleep(3600)
        dist.all_reduce(data, async_op=True).wait()
        if rank == 0:
            dist.send(data, 1)
        if work:
            work.wait()
        data[0].item()


def start():
    """Lets all ranks finish their imports first, since the timeout is short."""
    import torch._dynamo
    import torch.distributed.fsdp

    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.set(f"ready{rank}", "")
    store.wait([f"ready{each}" for each in range(world_size)])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(options.backend, timeout=timeout)
    dist.barrier()


def save_flight_recorder():
    trace = torch._C._distributed_c10d._dump_fr_trace(backend=options.backend)
    with open(os.environ["TORCH_FR_DUMP_TEMP_FILE"] + str(rank), "wb") as file:
        file.write(trace)


start()
if options.backend != "nccl":  # The others write no dump at a timeout.
    delay_s = options.timeout + (4 if options.backend == "gloo" else -1)  # NCCL ends the process.
    threading.Timer(delay_s, save_flight_recorder).start()
if options.fault == "both_receive":
    exchange(torch.ones(4, device=device))
elif options.fault == "both_receive_batched":
    exchange_in_batches(torch.ones(4, device=device))
elif options.fault == "sleeps_after_irecv":
    receive_early(torch.ones(4, device=device))
elif options.fault.startswith("subgroup"):
    reduce_in_pairs(torch.ones(4, device=device))
else:
    train()
dist.barrier()
dist.destroy_process_group()
