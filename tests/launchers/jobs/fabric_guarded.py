"""Rank 0 alone makes the Fabric call that the argument names."""

import sys

from common import FAULT_STEP, announce, batches, network
from lightning.fabric import Fabric


def main(call: str) -> None:
    fabric = Fabric(accelerator="cpu", devices=3, strategy="ddp")
    fabric.launch()
    announce(fabric.global_rank)
    model = fabric.setup_module(network())
    for step, (batch,) in enumerate(batches()):
        loss = model(batch).sum()
        fabric.backward(loss)
        if fabric.is_global_zero and step == FAULT_STEP:
            if call == "save":
                fabric.save("model.ckpt", {"model": model})  # <- culprit: save
            else:
                fabric.all_gather(loss)  # <- culprit: all_gather


if __name__ == "__main__":
    main(sys.argv[1])
