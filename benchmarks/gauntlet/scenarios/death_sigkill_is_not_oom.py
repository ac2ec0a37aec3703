"""Exit code -9 with memory to spare: something else sent the signal."""

# /// expect
# kind = "death"
# causes = ["signal"]
# culprits = [1]
# ///
import os
import signal

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(10_000):
        train_step()
        if step == kit.WARM and rank == 1:
            kit.fault()
            os.kill(os.getpid(), signal.SIGKILL)


main()
