"""The wrong call returns at once, so every rank spins on one line, GPUs alike."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call", "mismatched_call"]
# culprits = [1]
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def share_overflow(flag):
    dist.barrier(async_op=True)  # <~


def main():
    rank, loss, gradient = kit.start(), kit.ones(1), kit.ones(64)
    for step in range(10_000):
        kit.kernel(0.1)
        if step == kit.WARM and rank == 1:
            kit.fault()
            share_overflow(True)  # <~
        else:
            dist.all_reduce(gradient, dist.ReduceOp.MAX, async_op=True)
        dist.all_reduce(loss)
        loss.item()  # <-


main()
