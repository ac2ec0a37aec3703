"""One rank's shard of a distributed checkpoint meets a full disk. DCP then raises on every rank.

The shard is a link to /dev/full, so the kernel's ENOSPC is real.
After https://github.com/awslabs/awsome-distributed-ai/pull/1225, where one target was full.
"""

# /// expect
# kind = "death"
# causes = ["exit"]
# culprits = [2]
# mentions = ["(?i)no space|ENOSPC|disk[^.]*full"]
# wrapped = true
# ///
import time

import kit
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main():
    rank = kit.start()
    model = fully_shard(torch.nn.Linear(384, 384), mesh=init_device_mesh("cpu", (3,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 2000):
        model(torch.randn(8, 384)).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.05)
        if step % (kit.WARM // 2) == 0:
            folder = kit.SCRATCH / f"step{step}"
            if rank == 2 and step == kit.WARM:
                folder.mkdir(exist_ok=True)
                (folder / "__2_0.distcp").symlink_to("/dev/full")
                kit.fault()
            dcp.save(model.state_dict(), checkpoint_id=folder)  # <-


main()
