"""One rank prints a caught error through `sys.excepthook`, and goes on. Later a peer pauses."""

# /// expect
# kind = "none"
# wrapped = true
# ///
import sys
import time

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(2 * kit.WARM):
        try:
            if rank == 1 and step == 60:
                raise ValueError("a bad sample, replaced")
        except ValueError:
            sys.excepthook(*sys.exc_info())
        train_step()
        if rank == 0 and step == kit.WARM:
            time.sleep(8)
    kit.finish()


main()
