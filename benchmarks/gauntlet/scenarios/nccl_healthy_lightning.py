"""Lightning starts the ranks, logs with sync_dist on all of them, validates and checkpoints."""

# /// expect
# kind = "none"
# launch = "python"
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 8)

    def training_step(self, batch, batch_idx):
        kit.kernel(0.1)
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, sync_dist=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("validation_loss", self.layer(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(accelerator="gpu", devices=3, strategy="ddp", max_epochs=2)
trainer.fit(Model(), *(DataLoader(torch.randn(size, 64), batch_size=8) for size in (1200, 120)))
