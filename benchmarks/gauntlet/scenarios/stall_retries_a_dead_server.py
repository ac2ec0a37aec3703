"""Rank 1 retries a refused connection for ever, and logs each try."""

# /// expect
# kind = "stall"
# causes = ["sleep", "io"]
# culprits = [1]
# flags = ["--stall-after", "10"]
# within = 22
# ///
import itertools
import socket
import time

import kit


def upload(address):
    for n in itertools.count():  # <-
        try:  # <-
            return socket.create_connection(address)  # <-
        except OSError as error:  # <-
            print(f"try {n}: {error}", flush=True)  # <-
            time.sleep(0.5)  # <-
    return None


def main():
    rank, train_step = kit.start(), kit.trainer()
    closed = socket.socket()
    closed.bind(("127.0.0.1", 0))
    for step in range(10_000):
        train_step()
        if step == 60 and rank == 1:
            kit.fault()
            upload(closed.getsockname())


main()
