"""The link retries for 25 s. Hosts have queued different numbers of calls, and all GPUs spin."""

# /// expect
# kind = "none"
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, gradient, loss = kit.start(), kit.ones(64), kit.ones(1)
    for step in range(kit.WARM + 20):
        if step == kit.WARM and rank == 0:
            kit.flap_link(25)
        kit.kernel(0.1)
        dist.all_reduce(gradient)
        if rank == 0:
            gradient[0].item()
        dist.all_reduce(loss)
        if step % 4 == 3:
            gradient[0].item()
    kit.finish()


main()
