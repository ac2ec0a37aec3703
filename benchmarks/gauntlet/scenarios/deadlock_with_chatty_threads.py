"""A plain deadlock, while every rank has a thread that logs and burns CPU in bursts."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [0]
# ///
import socket
import threading
import time

import kit
import torch.distributed as dist


def report_system_metrics():
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    tracker, _ = server.accept()
    with open(kit.SCRATCH / "metrics", "ab", buffering=0) as log:
        while True:
            client.sendall(bytes(20_000))
            log.write(tracker.recv(20_000, socket.MSG_WAITALL))
            sum(range(2_000_000))
            time.sleep(0.3)


def main():
    rank, train_step = kit.start(), kit.trainer()
    threading.Thread(target=report_system_metrics, daemon=True).start()
    for step in range(10_000):
        train_step()
        if step == 60 and rank == 0:
            kit.fault()
            dist.broadcast_object_list(["stop?"], src=1)  # <-


main()
