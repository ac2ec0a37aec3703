"""`Metric.compute()` gathers from all ranks, and only rank 0 calls it."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [0]
# ///
import kit
from torchmetrics import MeanMetric


def main():
    rank, train_step, metric = kit.start(), kit.trainer(), MeanMetric()
    for step in range(10_000):
        metric.update(train_step())
        if step == kit.WARM and rank == 0:
            kit.fault()
            print("mean loss", metric.compute())  # <-


main()
