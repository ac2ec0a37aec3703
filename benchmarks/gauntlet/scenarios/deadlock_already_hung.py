"""The agent starts after the hang, is told no pid, and the loop lives at module level."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [1]
# late = true
# ///
import kit
import torch.distributed as dist

rank, train_step = kit.start(), kit.trainer()
for step in range(10_000):
    train_step()
    if step == 20 and rank == 1:
        kit.fault()
        dist.barrier()  # <-
