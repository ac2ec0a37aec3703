"""All stacks are alike; only NVML tells that one GPU is gone."""

# /// expect
# kind = "stall"
# causes = ["gpu"]
# culprits = [2]
# gpu = true
# ///
import kit


def main():
    rank, loss = kit.start(), kit.gpu()
    for step in range(10_000):
        loss.launch(50)
        if step == kit.WARM and rank == 2:
            kit.fault()
            loss.fall_off_bus()
        else:
            loss.all_reduce()
        loss.item()  # <-


main()
