"""Rank 0 sleeps in `subprocess.run` for 45 s while its child, like a compiler, works."""

# /// expect
# kind = "none"
# ///
import subprocess

import kit
import torch.distributed as dist


def main():
    if kit.start() == 0:
        subprocess.run(["timeout", "45", "sh", "-c", "while :; do :; done"])
    dist.barrier()
    train_step = kit.trainer()
    for step in range(40):
        train_step()
    kit.finish()


main()
