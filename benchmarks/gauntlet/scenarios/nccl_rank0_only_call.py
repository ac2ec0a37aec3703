"""Rank 0 alone reduces a metric and reads it, while the others wait in a barrier."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call", "mismatched_call"]
# culprits = [0]
# within = 5
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, gradient, accuracy = kit.start(), kit.ones(64), kit.ones(10)
    for step in range(kit.WARM):
        kit.kernel(0.1)
        dist.all_reduce(gradient)
        gradient[0].item()
    kit.fault()
    if rank == 0:  # <~
        dist.all_reduce(accuracy)  # <~
        print("accuracy", accuracy[0].item())
    dist.barrier()


main()
