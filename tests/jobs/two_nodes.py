"""One of two ranks that take turns over TCP, with no torch. Rank 1 stops once `hang` exists."""

import os
import socket
import time


def connect(rank):
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0:
        return socket.create_server(master).accept()[0]
    while True:
        try:
            return socket.create_connection(master)
        except ConnectionError:
            time.sleep(0.1)


def train(rank, peer):
    confidential_duration = 3600
    for step in range(10**6):  # noqa: B007 (hangwatch reads it)
        if rank == 1 and os.path.exists("hang"):
            time.sleep(confidential_duration)
        peer.sendall(b".")
        peer.recv(1)
        time.sleep(0.05)


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    train(rank, connect(rank))
