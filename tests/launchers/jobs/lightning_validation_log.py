"""Rank 1 alone logs in validation, where values are synced at the end of the epoch by default."""

from __future__ import annotations

import torch
from common import batches
from lightning_common import Healthy, fit


class Model(Healthy):
    def val_dataloader(self) -> object:
        return batches(6)

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        if self.global_rank == 1:
            self.log("val_loss", self.loss(batch), sync_dist=True)


if __name__ == "__main__":
    fit(Model())
