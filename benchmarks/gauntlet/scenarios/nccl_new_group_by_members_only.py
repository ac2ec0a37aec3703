"""Only its members create a group. It is split from the default group, which needs every rank."""

# /// expect
# kind = "deadlock"
# culprits = [0, 1]
# mentions = ["new_group"]
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(eager=True), kit.trainer()
    for step in range(1000):
        train_step()
        if step == kit.WARM and rank < 2:  # <~
            kit.fault()
            dist.new_group([0, 1])  # <- <~


main()
