"""Checks what each fault of the fake does to work and to NVML's readings, under torchrun."""

import os
import time

import cudakit as kit
import pynvml
import torch
import torch.distributed as dist
from show_gpus import describe


def wait_for_reading(gpu, wanted):
    deadline = time.monotonic() + 30
    while not describe(gpu).startswith(wanted):
        assert time.monotonic() < deadline, f"GPU {gpu} reads {describe(gpu)}, not {wanted}"
        time.sleep(0.01)


def seconds_for(work):
    start = time.monotonic()
    work()
    torch.cuda.synchronize()
    return time.monotonic() - start


def reduce_during_flap():
    kit.flap_link(2)
    dist.all_reduce(total)


pynvml.nvmlInit()
rank, total = kit.start(eager=True), kit.ones(1)
on_cpu = dist.new_group(backend="gloo")
wait_for_reading(rank, "idle, 0%, 110 W, 1980 MHz")

assert seconds_for(reduce_during_flap) >= 2
assert total.item() == 3

if rank == 1:
    kit.overheat_gpu()
    assert seconds_for(lambda: kit.kernel(1)) >= 1980 / 1200
kit.kernel(2)
wait_for_reading(rank, f"computing, 100%, 560 W, {1200 if rank == 1 else 1980} MHz")
reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(pynvml.nvmlDeviceGetHandleByIndex(rank))
assert bool(reasons) == (rank == 1)
torch.cuda.synchronize()

if rank == 2:
    kit.lose_gpu()
    kit.kernel(0)
elif rank == 1:
    kit.cut_link()
dist.barrier(on_cpu)
if rank < 2:
    # These two could finish their exchange, but for the link.
    exchange = (dist.isend, dist.irecv)[rank]
    for work in dist.batch_isend_irecv([dist.P2POp(exchange, total, 1 - rank)]):
        work.wait()
for gpu, reading in enumerate(["waiting for peers, 100%, 135 W"] * 2 + ["GPU is lost"]):
    wait_for_reading(gpu, reading)
assert not torch.cuda.current_stream().query()

dist.barrier(on_cpu)
print(f"rank {rank} is right", flush=True)
os._exit(0)  # An ordinary exit would wait for the GPU.
