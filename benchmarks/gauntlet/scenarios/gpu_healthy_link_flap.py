"""The link retries for 20 s. Every GPU spins, and the stages wait on different lines, as always."""

# /// expect
# kind = "none"
# gpu = true
# ///
import kit


def main():
    rank, loss = kit.start(), kit.gpu()
    for step in range(kit.WARM * 2):
        if step == kit.WARM and rank == 0:
            loss.flap_link(20)
        loss.launch(50)
        loss.all_reduce()
        if rank == 2:
            loss.item()
        else:
            loss.item()
    kit.finish()


main()
