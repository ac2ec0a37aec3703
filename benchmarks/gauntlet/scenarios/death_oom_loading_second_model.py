"""The first model is still held when the second loads. The kill comes within seconds."""

# /// expect
# kind = "death"
# causes = ["oom_kill"]
# culprits = [1]
# ranks = 2
# memory_mb = 1600
# within = 25
# ///
import time

import kit
import torch


def load_weights(shards):
    return [time.sleep(0.5) or torch.ones(50 << 20, dtype=torch.uint8) for _ in range(shards)]  # <-


def main():
    rank, train_step, models = kit.start(), kit.trainer(), []
    for split in range(2):
        if split == 1:
            kit.fault()
        models.append(load_weights(14 if rank == 1 else 1))
        for step in range(kit.WARM):
            train_step()


main()
