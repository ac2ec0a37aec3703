"""One rank leaves out one of two reductions of the same shape, while hosts run ahead of GPUs."""

# /// expect
# kind = "desync"
# culprits = [0]
# mentions = ["left out", "step (59|60|61)"]
# gpu = true
# wrapped = true
# ///
import time

import cudakit
import torch.distributed as dist


def main():
    rank = cudakit.start()
    loss, tokens = cudakit.ones(), cudakit.ones()
    for step in range(100_000):
        time.sleep(0.08)
        cudakit.kernel(0.1)
        dist.all_reduce(loss)
        if rank == 0 and step == cudakit.WARM:
            cudakit.fault()
        else:
            dist.all_reduce(tokens)  # <~
        if step % 10 == 9:
            loss.sum().item()


main()
