"""One rank runs out of data and exits with 0. The launcher is content; the others spin for ever."""

# /// expect
# kind = "deadlock"
# causes = ["rank_exited"]
# culprits = [2]
# gpu = true
# ///
import kit


def main():
    rank, loss = kit.start(), kit.gpu()
    for step in range(kit.WARM if rank == 2 else 10_000):
        loss.launch(50)
        loss.all_reduce()
        loss.item()
    kit.fault()


main()
