"""All stacks are alike; only NVML tells that one GPU is gone."""

# /// expect
# kind = "stall"
# causes = ["gpu"]
# culprits = [2]
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, loss = kit.start(), kit.ones(1)
    for step in range(10_000):
        kit.kernel(0.1)
        if step == kit.WARM and rank == 2:
            kit.fault()
            kit.lose_gpu()
        dist.all_reduce(loss)
        loss.item()  # <-


main()
