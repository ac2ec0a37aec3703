"""Every rank made the same call and the network dropped it. No rank's code is to blame."""

# /// expect
# kind = "stall"
# causes = ["communication"]
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, loss = kit.start(), kit.ones(1)
    for step in range(10_000):
        if step == kit.WARM and rank == 0:
            kit.fault()
            kit.cut_link()
        kit.kernel(0.1)
        dist.all_reduce(loss)
        loss.item()


main()
