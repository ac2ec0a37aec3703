"""Every rank raises. The first is still flushing its logger when torchrun sends it SIGTERM."""

# /// expect
# kind = "death"
# causes = ["exit"]
# culprits = [0]
# or_culprits = [[0, 1, 2]]
# mentions = ["loss is NaN"]
# wrapped = true
# ///
import atexit
import time

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    if rank == 0:
        atexit.register(time.sleep, 5)
    for step in range(kit.WARM):
        train_step()
    kit.fault()
    time.sleep(0.3 * rank)
    raise ValueError("loss is NaN")  # <-


main()
