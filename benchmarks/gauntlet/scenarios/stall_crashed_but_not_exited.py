"""A rank raised, but a non-daemon thread keeps it alive, so the launcher sees nothing wrong."""

# /// expect
# kind = "stall"
# causes = ["exiting"]
# culprits = [1]
# ///
import threading

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    threading.Thread(target=threading.Event().wait, name="uploader").start()
    for step in range(10_000):
        train_step()
        if step == kit.WARM and rank == 1:
            kit.fault()
            raise ValueError("corrupt sample")


main()
