"""Rank 0 posts a metric to a tracking server that accepts the connection and never answers."""

# /// expect
# kind = "stall"
# causes = ["io"]
# culprits = [0]
# ///
import logging
import logging.handlers
import socket

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    server = socket.create_server(("127.0.0.1", 0))
    tracker = logging.getLogger("tracker")
    tracker.addHandler(logging.handlers.HTTPHandler(f"127.0.0.1:{server.getsockname()[1]}", "/"))
    for step in range(10_000):
        loss = train_step()
        if step == kit.WARM and rank == 0:
            kit.fault()
            tracker.warning("loss %f", loss)  # <-


main()
