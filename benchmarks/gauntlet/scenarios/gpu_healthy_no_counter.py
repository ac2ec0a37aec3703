"""A module-level GPU loop: each sample shows the same line, and no counter is in sight."""

# /// expect
# kind = "none"
# gpu = true
# flags = ["--busy-after", "20"]
# ///
import cudakit as kit
import torch.distributed as dist

rank, loss = kit.start(), kit.ones(1)
for _ in range(150):
    kit.kernel(0.3)
    dist.all_reduce(loss)
    loss.item()
kit.finish()
