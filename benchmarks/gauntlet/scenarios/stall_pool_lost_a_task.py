"""A pool's worker exits in the middle of a task, so `map` waits for ever on idle workers."""

# /// expect
# kind = "stall"
# causes = ["child"]
# culprits = [0]
# flags = ["--stall-after", "10"]
# within = 22
# ///
import multiprocessing
import os

import kit


def score(sample):
    if sample == 3:
        os._exit(0)
    return sample


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(10_000):
        train_step()
        if step == 60 and rank == 0:
            with multiprocessing.get_context("fork").Pool(2) as pool:
                kit.fault()
                pool.map(score, range(8))  # <-


main()
