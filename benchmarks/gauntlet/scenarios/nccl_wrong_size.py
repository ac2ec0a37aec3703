"""One rank reduces a shorter tensor. Every host has queued later steps by the time it waits."""

# /// expect
# kind = "deadlock"
# causes = ["mismatched_call"]
# culprits = [2]
# within = 5
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, gradient = kit.start(), kit.ones(64)
    for step in range(10_000):
        batch_size = 8
        if step == kit.WARM and rank == 2:
            kit.fault()
            batch_size = 5
        kit.kernel(0.1)
        dist.all_reduce(kit.ones(batch_size))  # <~
        dist.all_reduce(gradient)
        if step % 4 == 3:
            gradient[0].item()


main()
