"""Two hosts queue ten seconds of steps at once and wait, while rank 0 reads each step's loss."""

# /// expect
# kind = "none"
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, gradient, loss = kit.start(), kit.ones(64), kit.ones(1)
    for step in range(kit.WARM + 200):
        kit.kernel(0.05)
        reduction = dist.all_reduce(gradient, async_op=True)
        dist.all_reduce(loss)
        reduction.wait()
        if step < kit.WARM or rank == 0:
            gradient[0].item()
    kit.finish()


main()
