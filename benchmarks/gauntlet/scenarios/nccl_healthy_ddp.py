"""A DDP job that also shares Python objects and averages a metric."""

# /// expect
# kind = "none"
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(100):
        train_step()
        if step % 20 == 0:
            settings, reports = [{"step": step}, "warm"] if rank == 0 else [None, None], [None] * 3
            dist.broadcast_object_list(settings)
            dist.all_gather_object(reports, "x" * rank)
            assert (settings, reports) == ([{"step": step}, "warm"], ["", "x", "xx"])
            dist.all_reduce(kit.ones(), dist.ReduceOp.AVG)
    kit.finish()


main()
