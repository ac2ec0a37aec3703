"""A real job on gloo that keeps to the rate of steps in its arguments, whatever the load."""

import sys
import time

import torch
import torch.distributed as dist


def train(steps, steps_per_s):
    total, began_at = torch.zeros(8), time.monotonic()
    for step in range(steps):
        rest_s = max(0, began_at + (step + 1) / steps_per_s - time.monotonic())
        dist.all_reduce(total); time.sleep(rest_s)  # noqa: E702  # fmt: skip


dist.init_process_group("gloo")
dist.barrier()
train(int(sys.argv[1]), float(sys.argv[2]))
dist.destroy_process_group()
