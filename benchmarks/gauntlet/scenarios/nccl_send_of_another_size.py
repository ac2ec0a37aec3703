"""A stage sends a short last batch, and the next stage receives a whole one."""

# /// expect
# kind = "deadlock"
# causes = ["mismatched_call"]
# culprits = [0]
# mentions = ["shape"]
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, loss = kit.start(), kit.ones(1)
    dist.barrier()
    for step in range(1000):
        activations = kit.ones(32)
        if rank > 0:
            dist.recv(activations, rank - 1)
        kit.kernel(0.03)
        if step == kit.WARM and rank == 0:
            kit.fault()
            activations = kit.ones(20)
        if rank < 2:
            dist.send(activations, rank + 1)  # <~
        dist.all_reduce(loss)
        loss.item()


main()
