"""Rank 0 downloads slowly, while the others poll for the file in a sleep loop."""

# /// expect
# kind = "none"
# flags = ["--stall-after", "10"]
# ///
import socket
import threading
import time

import kit


def serve(server):
    with server.accept()[0] as client:
        for _ in range(80):
            client.sendall(bytes(1 << 15))
            time.sleep(0.25)


def main():
    rank, done = kit.start(), kit.SCRATCH / "dataset"
    if rank == 0:
        server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=serve, args=(server,)).start()
        with socket.create_connection(server.getsockname()) as source:
            done.write_bytes(source.makefile("rb").read())
    while not done.exists():
        time.sleep(0.5)
    kit.finish()


main()
