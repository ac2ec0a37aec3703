"""One rank polls for a file that never comes, so the others never get through start-up."""

# /// expect
# kind = "stall"
# causes = ["sleep"]
# culprits = [2]
# ///
import os
import time

import kit


def main():
    if os.environ["RANK"] == "2":
        kit.fault()
        polls = 0
        while not os.path.exists(kit.SCRATCH / "download.done"):  # <-
            polls += 1  # <-
            time.sleep(0.1)  # <-
    kit.start()
    kit.trainer()()


main()
