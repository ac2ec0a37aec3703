"""Two groups are used in opposite orders."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# wrapped = true
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    groups = [dist.new_group(), dist.new_group()]
    for step in range(1000):
        train_step()
        order = groups
        if step == kit.WARM and rank == 1:
            kit.fault()
            order = groups[::-1]
        for group in order:
            dist.all_reduce(kit.ones(8), group=group)  # <~


main()
