"""One rank has a batch more. DDP's call is made on autograd's thread, with no Python frame."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# wrapped = true
# mentions = ["(?i)batch|steps"]
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(kit.WARM + (rank == 1)):
        if step == kit.WARM:
            kit.fault()
        train_step()
    metrics = kit.ones()
    dist.all_reduce(metrics)
    metrics[0].item()


main()
