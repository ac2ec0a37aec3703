"""Rank 0 trickles a checkpoint to slow storage for 45 s: hardly any CPU, but bytes move."""

# /// expect
# kind = "none"
# ///
import time

import kit


def save(path):
    with open(path, "wb", buffering=0) as checkpoint:
        for _ in range(90):
            checkpoint.write(bytes(1 << 20))
            time.sleep(0.5)


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(kit.WARM + 20):
        train_step()
        if step == kit.WARM and rank == 0:
            save(kit.SCRATCH / "checkpoint.pt")
    kit.finish()


main()
