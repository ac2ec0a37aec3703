"""Rank 0 alone computes a metric, which gathers its state from every rank."""

from common import FAULT_STEP, batches, join_group, network
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import MeanMetric


def main() -> None:
    rank = join_group()
    model = DistributedDataParallel(network())
    mean_loss = MeanMetric()
    for step, (batch,) in enumerate(batches()):
        loss = model(batch).sum()
        loss.backward()
        mean_loss.update(loss.detach())
        if rank == 0 and step == FAULT_STEP:
            print(mean_loss.compute())  # <- culprit


if __name__ == "__main__":
    main()
