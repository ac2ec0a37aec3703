"""One rank is frozen by SIGSTOP."""

# /// expect
# kind = "stall"
# causes = ["stopped"]
# culprits = [2]
# ///
import os
import signal

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(10_000):
        train_step()
        if step == kit.WARM and rank == 2:
            kit.fault()
            os.kill(os.getpid(), signal.SIGSTOP)  # <-


main()
