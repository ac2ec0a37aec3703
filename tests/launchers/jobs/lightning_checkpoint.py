"""Rank 0 alone calls trainer.save_checkpoint, which ends in a barrier."""

from typing import Any

from common import FAULT_STEP
from lightning_common import Healthy, fit


class Model(Healthy):
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.trainer.is_global_zero and batch_idx == FAULT_STEP:
            self.trainer.save_checkpoint("model.ckpt")  # <- culprit


if __name__ == "__main__":
    fit(Model())
