"""Rank 0 runs a 45 s kernel. Every stack is frozen on the same line, and nothing is wrong."""

# /// expect
# kind = "none"
# gpu = true
# ///
import kit


def main():
    rank, loss = kit.start(), kit.gpu()
    for step in range(kit.WARM + 20):
        loss.launch(45_000 if step == kit.WARM and rank == 0 else 50)
        loss.all_reduce()
        loss.item()
    kit.finish()


main()
