"""One rank waits on the handle of a collective that only it began."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [2]
# ///
import kit
import torch
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    norms = dist.new_group()
    for step in range(10_000):
        train_step()
        if step == 60 and rank == 2:
            kit.fault()
            handle = dist.all_reduce(torch.ones(1), group=norms, async_op=True)
            handle.get_future().wait()  # <-


main()
