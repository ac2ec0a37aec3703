"""A job with no torch in it, so that it starts at once: lockstep.py FOLDER WORLD_SIZE.

Each step, a rank obeys the order in FOLDER/RANK.order. Like torchrun, the launcher stops all
ranks when one fails. Lines that tests look for end in a mark.
"""

import contextlib
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import wait
from pathlib import Path

PAGE = 4096
KEPT = []


def read_order(folder, rank):
    with contextlib.suppress(FileNotFoundError):
        return (folder / f"{rank}.order").read_text().split() or ["train"]
    return ["train"]


def take_memory(kibibytes):
    KEPT.append(b"x" * (kibibytes << 10))


def worker(what, held):
    if what != "stuck":
        Path("/proc/self/comm").write_text("pt_data_worker")
    while what == "leaky":
        take_memory(4096)
        time.sleep(0.05)
    if what == "shm":
        with open("/dev/shm/batch", "w+b") as file:
            file.truncate(1 << 30)
            pages = mmap.mmap(file.fileno(), 0)
            time.sleep(2.5)
            for offset in range(0, len(pages), PAGE):
                pages[offset] = 1
    held.acquire()  # mark: worker


def start_worker(what):
    held = threading.Lock()
    with held:
        child = multiprocessing.get_context("fork").Process(target=worker, args=(what, held))
        child.start()
    return child


def train(folder, rank, everyone, nobody):
    (folder / f"{rank}.pid").write_text(str(os.getpid()))
    child = None
    for step in range(10**6):  # noqa: B007 (hangwatch reads it)
        order, *arguments = read_order(folder, rank)
        if order == "diverge":
            nobody.wait()  # mark: diverge
        while read_order(folder, rank) == ["sleep"]:  # mark: sleep
            time.sleep(0.5)  # mark: sleep
        if order == "exit":
            sys.exit(int(arguments[0]))
        if order == "leak":
            take_memory(int(arguments[0]))
        if order == "worker":
            child = child or start_worker(arguments[0])
            child.join(None if arguments[0] == "stuck" else 0)
            if child.exitcode:
                sys.exit(1)
        with contextlib.suppress(threading.BrokenBarrierError):
            everyone.wait()
        if order == "finish":
            everyone.abort()
        if everyone.broken:
            return
        time.sleep(0.05)


def launch(folder, world_size):
    context = multiprocessing.get_context("spawn")
    barriers = context.Barrier(world_size), context.Barrier(world_size)
    ranks = []
    for rank in range(world_size):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_PORT=str(os.getpid()))
        ranks.append(context.Process(target=train, args=(folder, rank, *barriers)))
        ranks[-1].start()
    signal.signal(signal.SIGTERM, lambda *_: [rank.terminate() for rank in ranks])
    while living := [rank for rank in ranks if rank.exitcode is None]:
        if any(rank.exitcode for rank in ranks):
            for rank in living:
                rank.terminate()
        wait([rank.sentinel for rank in living])
        time.sleep(0.1)
    return int(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    sys.exit(launch(Path(sys.argv[1]), int(sys.argv[2])))
