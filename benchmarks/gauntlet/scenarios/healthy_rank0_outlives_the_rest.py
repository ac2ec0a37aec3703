"""The other ranks exit, and rank 0 goes on to evaluate, with pauses."""

# /// expect
# kind = "none"
# flags = ["--stall-after", "10"]
# ///
import time

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(60):
        train_step()
    kit.finish()
    if rank == 0:
        for shard in range(8):
            time.sleep(2.5)


main()
