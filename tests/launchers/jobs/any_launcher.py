"""Rank 1 takes a branch with a collective in it. Takes its rank from whatever launched it."""

import argparse
import os
import socket

import torch
import torch.distributed as dist
from common import FAULT_STEP, STEPS, announce

RANK_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]


def train(rank: int, world_size: int) -> None:
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    announce(rank)
    for step in range(STEPS):
        if rank == 1 and step == FAULT_STEP:
            dist.barrier()  # <- culprit
        dist.all_reduce(torch.ones(4))


def spawned(rank: int, world_size: int, port: int) -> None:
    # As in the PyTorch tutorial: set this late, the address is not in /proc/PID/environ.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    train(rank, world_size)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--spawn", type=int, help="start this many ranks with mp.spawn")
    parser.add_argument("--fail-first-attempt", action="store_true")
    options, _ = parser.parse_known_args()
    if options.fail_first_attempt and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise SystemExit(1)
    if options.spawn:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torch.multiprocessing.spawn(spawned, (options.spawn, port), nprocs=options.spawn)
        return
    rank, size = next(names for names in RANK_VARIABLES if names[0] in os.environ)
    train(int(os.environ[rank]), int(os.environ[size]))


if __name__ == "__main__":
    main()
