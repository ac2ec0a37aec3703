"""One rank calls a barrier that the others do not, in a DDP job."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# wrapped = true
# mentions = ["barrier"]
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(1000):
        train_step()
        if step == kit.WARM and rank == 1:
            kit.fault()
            dist.barrier()  # <~


main()
