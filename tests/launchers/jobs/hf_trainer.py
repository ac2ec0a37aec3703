"""A Hugging Face Trainer callback evaluates on the main process alone."""

from __future__ import annotations

from typing import Any

import torch
from common import FAULT_STEP, STEPS, announce, network
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.network(features)
        return {"loss": (logits - labels).square().mean(), "logits": logits}


def main() -> None:
    rows = [{"features": torch.randn(8), "labels": torch.randn(1)} for _ in range(64)]
    arguments = TrainingArguments("output", use_cpu=True, ddp_backend="gloo", max_steps=STEPS)
    trainer = Trainer(Model(), arguments, train_dataset=rows, eval_dataset=rows)
    announce(arguments.process_index)

    class Evaluate(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.is_world_process_zero and state.global_step == FAULT_STEP:
                trainer.evaluate()  # <- culprit

    trainer.add_callback(Evaluate())
    trainer.train()


if __name__ == "__main__":
    main()
