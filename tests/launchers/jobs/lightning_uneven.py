"""Rank 1 has one batch more than its peers."""

from common import FAULT_STEP, batches
from lightning_common import Healthy, fit


class Model(Healthy):
    def train_dataloader(self) -> object:
        return batches(self.trainer.world_size * (FAULT_STEP + (self.global_rank == 1)))

    def on_train_epoch_end(self) -> None:
        self.trainer.strategy.barrier()


if __name__ == "__main__":
    fit(Model())
