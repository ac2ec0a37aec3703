"""One rank's kernel runs for 45 s. All ranks have enqueued the same call."""

# /// expect
# kind = "none"
# wrapped = true
# gpu = true
# ///
import cudakit as kit


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(kit.WARM + 20):
        if step == kit.WARM and rank == 1:
            kit.kernel(45)
        train_step()
    kit.finish()


main()
