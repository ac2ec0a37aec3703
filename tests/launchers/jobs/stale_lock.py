"""Rank 1 waits for a lock that nobody will release: torch's build lock, or a filelock."""

import sys
from pathlib import Path

import torch.distributed as dist
from common import join_group
from filelock import FileLock
from torch.utils.cpp_extension import load


def build_extension() -> None:
    Path("build").mkdir()
    Path("build/lock").touch()  # What a build that was killed leaves behind.
    Path("kernel.cpp").touch()
    load("kernel", ["kernel.cpp"], build_directory="build")  # <- culprit: build


def main(lock: str) -> None:
    rank = join_group()
    cache = FileLock("cache.lock")
    if rank == 0:
        cache.acquire()
    dist.barrier()
    if rank == 1:
        if lock == "build":
            build_extension()
        else:
            cache.acquire()  # <- culprit: filelock
    dist.barrier()


if __name__ == "__main__":
    main(sys.argv[1])
