"""One rank walks its groups in another order. Hosts make all the calls, and streams cross."""

# /// expect
# kind = "deadlock"
# causes = ["mismatched_call"]
# culprits = [1]
# within = 5
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, gradient = kit.start(), kit.ones(64)
    groups = [dist.new_group(), dist.new_group()]
    for step in range(10_000):
        if step == kit.WARM and rank == 1:
            kit.fault()
            groups.reverse()
        kit.kernel(0.1)
        for group in groups:
            dist.all_reduce(gradient, group=group)  # <~
        gradient[0].item()


main()
