"""A retry loop never ends. Its counter rises and it burns a core, but the job goes nowhere."""

# /// expect
# kind = "stall"
# causes = ["busy"]
# culprits = [1]
# flags = ["--busy-after", "35"]
# within = 50
# ///
import kit


def find_valid_crop(width):
    attempt = 0
    while attempt % 7 + width < 100:  # <-
        attempt += 1  # <-


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(10_000):
        if step == kit.WARM and rank == 1:
            kit.fault()
            find_valid_crop(width=3)
        train_step()


main()
