"""One rank runs out of data and exits with 0. The launcher is content; the others spin for ever."""

# /// expect
# kind = "deadlock"
# causes = ["rank_exited"]
# culprits = [2]
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, loss = kit.start(), kit.ones(1)
    for step in range(kit.WARM if rank == 2 else 10_000):
        kit.kernel(0.1)
        dist.all_reduce(loss)
        loss.item()
    kit.fault()


main()
