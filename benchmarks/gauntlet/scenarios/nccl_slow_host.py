"""One rank prepares each batch for 50 ms, while its peers wait in `item()`."""

# /// expect
# kind = "slow"
# culprits = [1]
# lost_percent = [20, 45]
# wrapped = true
# gpu = true
# ///
import time

import cudakit as kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(10_000):
        if step == kit.WARM and rank == 1:
            kit.fault()
        if step >= kit.WARM and rank == 1:
            time.sleep(0.05)  # <-
        train_step()


main()
