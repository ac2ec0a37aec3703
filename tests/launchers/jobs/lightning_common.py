"""A healthy Lightning model and trainer. `pytorch_lightning` is the name in both 1.x and 2.x."""

from __future__ import annotations

import pytorch_lightning as pl
import torch
from common import announce, batches, network


class Healthy(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()

    def on_fit_start(self) -> None:
        announce(self.global_rank)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return self.loss(batch)

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.network(batch[0]).square().mean()
        return loss

    def train_dataloader(self) -> object:
        return batches()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(model: Healthy, strategy: str = "ddp") -> None:
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=3,
        strategy=strategy,
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(model)
