"""Every rank made the same call and the network dropped it. No rank's code is to blame."""

# /// expect
# kind = "stall"
# causes = ["communication"]
# gpu = true
# ///
import kit


def main():
    rank, loss = kit.start(), kit.gpu()
    for step in range(10_000):
        if step == kit.WARM and rank == 0:
            kit.fault()
            loss.cut_link()
        loss.launch(50)
        loss.all_reduce()
        loss.item()


main()
