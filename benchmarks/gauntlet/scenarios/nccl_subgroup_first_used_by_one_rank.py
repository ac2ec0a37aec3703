"""One rank alone first uses a subgroup. On torch 2.14, it blocks while the communicator is made."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    pair = dist.new_group([1, 2])
    for step in range(1000):
        train_step()
        if step == kit.WARM and rank == 1:
            kit.fault()
            dist.all_reduce(kit.ones(), group=pair)  # <~


main()
