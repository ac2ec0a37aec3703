"""Rank 0 alone calls DeepSpeed's save_checkpoint."""

import deepspeed
import torch
from common import FAULT_STEP, announce, batches, network


def main() -> None:
    deepspeed.init_distributed("gloo")
    model = network()
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}},
    )
    announce(engine.global_rank)
    for step, (batch,) in enumerate(batches()):
        engine.backward(engine(batch).sum())
        engine.step()
        if engine.global_rank == 0 and step == FAULT_STEP:
            engine.save_checkpoint("checkpoint")  # <- culprit


if __name__ == "__main__":
    main()
