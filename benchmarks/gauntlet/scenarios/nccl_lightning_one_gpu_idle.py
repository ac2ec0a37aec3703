"""Lightning logs a key with sync_dist on some ranks only, at the end of the last epoch.

The rank with nothing to log finishes and exits, so its GPU reads 0%. The others read 100%.
"""

# /// expect
# kind = "deadlock"
# culprits = [2]
# mentions = ["sync_dist", "worst_loss"]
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

    def on_train_epoch_end(self):
        hard_losses = [] if self.global_rank == 2 else [2.5]
        if hard_losses:
            kit.fault()
            self.log("worst_loss", max(hard_losses), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    accelerator="gpu", devices=3, strategy="ddp", max_epochs=1, enable_checkpointing=False
)
trainer.fit(Model(), DataLoader(torch.randn(24 * kit.WARM, 64), batch_size=8))
