"""Trains until a file named `finish` appears. Takes `plain`, `spawn` or `lightning`."""

import os
import socket
import sys
import time

import torch
import torch.distributed as dist
from common import announce


def is_told_to_finish() -> bool:
    time.sleep(0.05)
    votes = torch.tensor([float(os.path.exists("finish"))])
    dist.all_reduce(votes)
    return bool(votes.item())


def train(rank: int, world_size: int, port: int) -> None:
    address = f"tcp://127.0.0.1:{port}" if port else "env://"
    dist.init_process_group("gloo", address, rank=rank, world_size=world_size)
    announce(rank)
    while not is_told_to_finish():
        pass
    dist.destroy_process_group()


def train_with_lightning() -> None:
    from common import batches
    from lightning_common import Healthy, fit

    class Model(Healthy):
        def on_train_batch_end(self, *_: object) -> None:
            self.trainer.should_stop = is_told_to_finish()

        def train_dataloader(self) -> object:
            return batches(10_000)

    fit(Model())


def main(style: str) -> None:
    if style == "lightning":
        train_with_lightning()
    elif style == "spawn":
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torch.multiprocessing.spawn(train, (3, port), nprocs=3)
    else:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), 0)


if __name__ == "__main__":
    main(sys.argv[1])
