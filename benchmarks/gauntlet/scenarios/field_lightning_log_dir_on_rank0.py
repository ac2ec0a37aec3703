"""A rank-0-only hook reads `trainer.log_dir`, a property that hides a broadcast.

After https://github.com/Lightning-AI/pytorch-lightning/issues/18148
"""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [0]
# mentions = ["log_dir"]
# wrapped = true
# ///
import time
from pathlib import Path

import kit
import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def training_step(self, batch):
        time.sleep(0.05)
        return self.layer(batch).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class WriteNotes(L.Callback):
    @rank_zero_only
    def on_fit_start(self, trainer, module):
        kit.fault()
        folder = Path(trainer.log_dir)  # <-
        (folder / "notes.txt").write_text(repr(module))


trainer = L.Trainer(
    accelerator="cpu",
    devices=3,
    strategy="ddp",
    max_epochs=5,
    callbacks=[WriteNotes()],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), DataLoader(torch.randn(24_000, 64), batch_size=8))
