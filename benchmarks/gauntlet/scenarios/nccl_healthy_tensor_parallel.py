"""A tensor-parallel job in which all ranks gather a weight, and rank 0 logs it."""

# /// expect
# kind = "none"
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def main():
    rank = kit.start()
    layers = torch.nn.Linear(64, 96), torch.nn.ReLU(), torch.nn.Linear(96, 64)
    model = torch.nn.Sequential(*layers).cuda()
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cuda", (3,)), plan)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(100):
        optimizer.zero_grad()
        kit.kernel(0.1)
        loss = model(torch.ones(16, 64, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
        if step % 20 == 0:
            weight = model[0].weight.full_tensor()
            if rank == 0:
                print(weight.norm().item())
    kit.finish()


main()
