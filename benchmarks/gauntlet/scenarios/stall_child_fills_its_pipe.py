"""A child blocks on a full pipe that its parent reads only after waiting for it."""

# /// expect
# kind = "stall"
# causes = ["child"]
# culprits = [0]
# flags = ["--stall-after", "10"]
# within = 22
# ///
import subprocess

import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(10_000):
        train_step()
        if step == 60 and rank == 0:
            scorer = subprocess.Popen(["seq", "1000000"], stdout=subprocess.PIPE)
            kit.fault()
            scorer.wait()  # <-


main()
