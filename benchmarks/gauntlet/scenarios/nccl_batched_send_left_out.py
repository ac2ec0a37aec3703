"""Ranks pass a tensor round a ring with `batch_isend_irecv`, and one leaves out its send."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# or_culprits = [[1, 2]]
# mentions = ["recv"]
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, outgoing, incoming, loss = kit.start(), kit.ones(32), kit.ones(32), kit.ones(1)
    dist.barrier()
    for step in range(1000):
        kit.kernel(0.1)
        batch = [dist.P2POp(dist.irecv, incoming, (rank - 1) % 3)]
        if step == kit.WARM and rank == 1:
            kit.fault()
        else:
            batch.append(dist.P2POp(dist.isend, outgoing, (rank + 1) % 3))
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        dist.all_reduce(loss)
        loss.item()


main()
