"""One rank never gets to the first collective. On torch 2.14, its peers block as NCCL starts up."""

# /// expect
# kind = "stall"
# causes = ["sleep"]
# culprits = [1]
# gpu = true
# wrapped = true
# ///
import time

import cudakit as kit


def main():
    rank = kit.start()
    if rank == 1:
        kit.fault()
        while not (kit.SCRATCH / "download.done").exists():  # <-
            time.sleep(5)  # <-
    train_step = kit.trainer()
    for step in range(1000):
        train_step()


main()
