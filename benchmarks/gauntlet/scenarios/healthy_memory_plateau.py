"""Memory ramps up at start, then saws up and down while page cache fills the cgroup. No kill
comes.
"""

# /// expect
# kind = "none"
# ranks = 2
# memory_mb = 1600
# ///
import time

import kit
import torch


def main():
    rank, weights, buffers = kit.start(), [], []
    for shard in range(10):
        weights.append(torch.ones(20 << 20, dtype=torch.uint8))
        time.sleep(0.5)
    train_step = kit.trainer()
    with open(kit.SCRATCH / f"shards{rank}", "wb", buffering=0) as cache:
        for step in range(700):
            train_step()
            cache.write(bytes(1 << 20))
            buffers = [] if step % 50 == 0 else [*buffers, torch.ones(1 << 20, dtype=torch.uint8)]
    kit.finish()


main()
