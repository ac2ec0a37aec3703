"""A rank posts an irecv and then waits for its DataLoader. Its GPU spins like all the others."""

# /// expect
# kind = "stall"
# causes = ["dataloader"]
# culprits = [1]
# within = 20
# flags = ["--stall-after", "10"]
# gpu = true
# wrapped = true
# ///
import threading

import cudakit as kit
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset


class Shards(Dataset):
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if index == kit.WARM and self.rank == 1:
            kit.fault()
            threading.Event().wait()  # <-
        return index


def connect_ring(rank, state):
    """Return a group for each rank and the next, so that sends and receives go side by side.

    The first call on a group blocks the host until its peer comes, so each is used once, in order.
    """
    links = [dist.new_group([source, (source + 1) % 3]) for source in range(3)]
    for source, link in enumerate(links):
        if rank == source:
            dist.send(state, (source + 1) % 3, link)
        elif rank == (source + 1) % 3:
            dist.recv(state, source, link)
    return links


def main():
    rank, state, gradient = kit.start(), kit.ones(32), kit.ones(64)
    links = connect_ring(rank, state)
    batches = iter(DataLoader(Shards(rank), batch_size=None, num_workers=1))
    for step in range(10_000):
        incoming = dist.irecv(torch.empty_like(state), (rank - 1) % 3, links[rank - 1])
        next(batches)
        kit.kernel(0.1)
        dist.all_reduce(gradient)
        dist.send(state, (rank + 1) % 3, links[rank])
        incoming.wait()
        gradient[0].item()


main()
