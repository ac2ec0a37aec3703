"""One Lightning rank alone logs a key with sync_dist in mid-epoch. All GPUs then read 100%."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# mentions = ["sync_dist"]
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
        if batch_idx == kit.WARM and self.global_rank == 1:  # <~
            kit.fault()
            self.log("rare_event", loss, sync_dist=True)  # <- <~
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(accelerator="gpu", devices=3, strategy="ddp", max_epochs=1)
trainer.fit(Model(), DataLoader(torch.randn(24000, 64), batch_size=8))
