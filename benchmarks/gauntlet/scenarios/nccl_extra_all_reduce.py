"""The extra call returns at once, so its rank runs on and stands where its peers do."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# wrapped = true
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(eager=True), kit.trainer()
    for step in range(1000):
        train_step()
        if step == kit.WARM and rank == 1:
            kit.fault()
            dist.all_reduce(kit.ones(4))  # <~


main()
