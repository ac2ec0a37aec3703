"""Lightning starts the ranks itself; one of them alone meets a condition and logs with
sync_dist.
"""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [1]
# launch = "python"
# ///
import time

import kit
import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def training_step(self, batch, batch_idx):
        time.sleep(0.05)
        loss = self.layer(batch).pow(2).mean()
        if batch_idx == kit.WARM and self.global_rank == 1:
            kit.fault()
            self.log("rare_event", loss, sync_dist=True)  # <-
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=3,
    strategy="ddp",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Model(), DataLoader(torch.randn(24000, 64), batch_size=8))
