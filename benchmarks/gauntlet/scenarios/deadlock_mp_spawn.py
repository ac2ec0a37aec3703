"""`mp.spawn` ranks have no RANK in their environment, only an argument."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [2]
# launch = "python"
# ///
import kit
import torch
import torch.distributed as dist


def work(index):
    dist.init_process_group("gloo", f"file://{kit.SCRATCH}/store", rank=index, world_size=3)
    train_step = kit.trainer()
    for step in range(10_000):
        loss = train_step()
        if step == kit.WARM and index == 2:
            kit.fault()
            dist.broadcast(loss, src=0)  # <-


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=3)
