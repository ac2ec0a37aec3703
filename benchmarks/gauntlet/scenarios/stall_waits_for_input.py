"""A prompt that nobody sees."""

# /// expect
# kind = "stall"
# causes = ["stdin"]
# culprits = [0]
# ///
import kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(10_000):
        train_step()
        if step == kit.WARM and rank == 0:
            kit.fault()
            input("Overwrite the checkpoint? ")  # <-


main()
