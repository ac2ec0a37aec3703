"""The keys that Lightning reduces across ranks, read from a real Trainer."""

import subprocess

import pytest

from support.probes import answer, link_to, probed

JOB = """
    import sys, torch, torchmetrics
    L = __import__(sys.argv[1])

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.total = torch.nn.Linear(1, 1), torchmetrics.SumMetric()

        def training_step(self, batch):
            loss = self.layer(batch).sum()
            self.total(loss.detach())
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            self.log("local", loss, on_epoch=True)
            self.log("total", self.total, on_step=False, on_epoch=True)
            if self.current_epoch == 0:
                self.log("warm_up", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class Norms(L.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            model.log("norm", 1.0, on_step=False, on_epoch=True, sync_dist=True, reduce_fx="max")

    def reduce(value, group=None, reduce_op=None):
        if reduce_op == "max" and trainer.current_epoch == 1:
            print("reducing"); input()
        return value

    trainer = L.Trainer(
        accelerator="cpu", use_distributed_sampler=False, max_epochs=2,
        callbacks=[Norms()], logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )
    trainer.strategy.reduce, trainer.strategy.is_distributed = reduce, True
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1, 1)))
"""


@pytest.mark.parametrize(
    "package", ["lightning", pytest.param("pytorch_lightning", marks=pytest.mark.heavy)]
)
def test_synced_keys_come_in_order_with_their_hooks(start, package):
    child = start(JOB, package, env=probed(), stderr=subprocess.DEVNULL)
    synced = answer(link_to(child.pid)).record.synced
    assert [(v.key, v.hook, v.is_current) for v in synced] == [
        ("loss", "training_step", False),
        ("total", "training_step", False),
        ("warm_up", "training_step", False),
        ("norm", "on_train_batch_end", True),
    ]
    assert [[frame.line for frame in v.definitions] for v in synced[::3]] == [[9], [23]]
