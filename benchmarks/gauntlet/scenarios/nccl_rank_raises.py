"""One rank raises while its peers' kernels wait for it."""

# /// expect
# kind = "death"
# causes = ["exit"]
# culprits = [1]
# wrapped = true
# gpu = true
# ///
import cudakit as kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(1000):
        train_step()
        if step == kit.WARM and rank == 1:
            kit.fault()
            raise ValueError("bad batch")  # <-


main()
