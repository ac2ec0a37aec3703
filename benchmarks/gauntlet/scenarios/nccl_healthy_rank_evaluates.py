"""Rank 0 evaluates on its GPU for 45 s while the others wait in a barrier."""

# /// expect
# kind = "none"
# wrapped = true
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(kit.WARM + 20):
        train_step()
        if step == kit.WARM:
            for batch in range(225 * (rank == 0)):
                kit.kernel(0.2)
                kit.ones(1).item()
            dist.barrier()
    kit.finish()


main()
