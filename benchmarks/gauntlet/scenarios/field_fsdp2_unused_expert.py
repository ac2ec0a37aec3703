"""Under FSDP2 one rank routes no token to an expert, so its reduce-scatter is shorter.

On NCCL this hangs or corrupts gradients; gloo aborts on the size.
After https://github.com/pytorch/pytorch/issues/158719
"""

# /// expect
# kind = "death"
# culprits = [1]
# mentions = ["(?i)unused|no gradient|same parameters|without a gradient"]
# wrapped = true
# ///
import resource
import time

import kit
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(48, 48) for _ in range(3))

    def forward(self, tokens, routes):
        return sum(self.experts[index](tokens) for index in routes)


def main():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rank = kit.start()
    model = fully_shard(Mixture(), mesh=init_device_mesh("cpu", (3,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(2000):
        routes = [0, 1, 2]
        if rank == 1 and step == kit.WARM:
            kit.fault()
            routes = [0, 2]
        model(torch.randn(8, 48), routes).pow(2).mean().backward()  # <-
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.05)


main()
