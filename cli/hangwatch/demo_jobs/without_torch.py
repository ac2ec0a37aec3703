"""Processes in lockstep, of which only the one with a bad batch waits to log its loss."""

import multiprocessing
import os
import random
import signal
import sys
import time
from multiprocessing.synchronize import Barrier


def log_spike(loss: float, log_barrier: Barrier) -> None:
    log_barrier.wait()
    print("loss spike:", loss)


def train(rank: int, gradient_barrier: Barrier, log_barrier: Barrier) -> None:
    for step in range(10_000):
        loss = random.random() + (1000 if (rank, step) == (1, 80) else 0)
        if loss > 100:
            log_spike(loss, log_barrier)
        gradient_barrier.wait()
        time.sleep(0.05)


def launch(world_size: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    context = multiprocessing.get_context("spawn")
    barriers = context.Barrier(world_size), context.Barrier(world_size)
    for rank in range(world_size):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        context.Process(target=train, args=(rank, *barriers), daemon=True).start()
    for child in context.active_children():
        child.join()


if __name__ == "__main__":
    launch(int(sys.argv[1]))
