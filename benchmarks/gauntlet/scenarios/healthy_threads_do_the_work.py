"""Rank 0 sleeps on futures while its pool of threads computes."""

# /// expect
# kind = "none"
# flags = ["--stall-after", "10"]
# ///
from concurrent.futures import ThreadPoolExecutor

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(60):
        train_step()
        if step == 40 and rank == 0:
            with ThreadPoolExecutor(1) as pool:
                list(pool.map(kit.compute, [20]))
    kit.finish()


main()
