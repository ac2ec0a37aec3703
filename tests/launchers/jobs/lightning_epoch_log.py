"""Rank 1 alone logs an epoch value. Lightning syncs it long after the hook has returned."""

from __future__ import annotations

import torch
from common import FAULT_STEP
from lightning_common import Healthy, fit


class Model(Healthy):
    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = self.loss(batch)
        if self.global_rank == 1 and batch_idx == FAULT_STEP:
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss


if __name__ == "__main__":
    fit(Model())
