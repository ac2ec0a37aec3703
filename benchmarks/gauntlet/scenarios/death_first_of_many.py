"""One rank exits with an error, and its peers fail moments later on the broken connection."""

# /// expect
# kind = "death"
# causes = ["exit"]
# culprits = [2]
# ranks = 4
# nodes = 2
# ///
import os

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(10_000):
        train_step()
        if step == kit.WARM and rank == 2:
            kit.fault()
            os._exit(3)


main()
