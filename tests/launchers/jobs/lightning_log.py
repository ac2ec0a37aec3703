"""Rank 0 alone logs with sync_dist=True. Takes the name of a Lightning strategy."""

from __future__ import annotations

import sys

import torch
from common import FAULT_STEP
from lightning_common import Healthy, fit


class Model(Healthy):
    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = self.loss(batch)
        if self.trainer.is_global_zero and batch_idx == FAULT_STEP:
            self.log("loss", loss, sync_dist=True)  # <- culprit
        return loss


if __name__ == "__main__":
    fit(Model(), sys.argv[1])
