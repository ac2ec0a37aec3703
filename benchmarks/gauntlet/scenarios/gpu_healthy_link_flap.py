"""The link retries for 20 s. Every GPU spins, and the stages wait on different lines, as always."""

# /// expect
# kind = "none"
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, loss = kit.start(), kit.ones(1)
    for step in range(kit.WARM * 2):
        if step == kit.WARM and rank == 0:
            kit.flap_link(20)
        kit.kernel(0.1)
        dist.all_reduce(loss)
        if rank == 2:
            loss.item()
        else:
            loss.item()
    kit.finish()


main()
