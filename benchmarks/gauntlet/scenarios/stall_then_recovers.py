"""A 45 s back-off deserves a stack dump, but it is no deadlock, and the incident must close."""

# /// expect
# kind = "stall"
# causes = ["sleep"]
# culprits = [0]
# recovers = true
# ///
import time

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(kit.WARM + 300):
        train_step()
        if step == kit.WARM and rank == 0:
            kit.fault()
            time.sleep(45)  # <-
    kit.finish()


main()
