"""One GPU overheats and lowers its clock. Every host waits on the same line."""

# /// expect
# kind = "slow"
# causes = ["gpu"]
# culprits = [1]
# gpu = true
# lost_percent = [30, 50]
# mentions = ["1200 MHz"]
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, loss = kit.start(), kit.ones(1)
    for step in range(10_000):
        if step == kit.WARM and rank == 1:
            kit.fault()
            kit.overheat_gpu()
        kit.kernel(0.1)
        dist.all_reduce(loss)
        loss.item()


main()
