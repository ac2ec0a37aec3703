"""The main thread waits for an event that nobody sets, while an unrelated thread burns CPU."""

# /// expect
# kind = "stall"
# causes = ["lock"]
# culprits = [2]
# flags = ["--stall-after", "10"]
# within = 22
# ///
import hashlib
import threading

import kit


def checksum_forever():
    while True:
        hashlib.sha256(bytes(1 << 22)).digest()


def main():
    rank, train_step, uploaded = kit.start(), kit.trainer(), threading.Event()
    if rank == 2:
        threading.Thread(target=checksum_forever, daemon=True).start()
    for step in range(10_000):
        train_step()
        if step == 60 and rank == 2:
            kit.fault()
            uploaded.wait()  # <-


main()
