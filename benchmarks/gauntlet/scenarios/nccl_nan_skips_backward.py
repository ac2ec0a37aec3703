"""One rank skips a batch whose loss is NaN. The others' hosts run on to the epoch's barrier."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# mentions = ["skipped backward"]
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main():
    rank = kit.start()
    model = DistributedDataParallel(kit.network(), device_ids=[torch.cuda.current_device()])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(100):
        for step in range(20):
            kit.kernel(0.1)
            loss = model(torch.randn(16, 64).cuda()).square().mean()
            loss.item()
            if rank == 1 and (epoch, step) == (1, 7):
                kit.fault()
                continue
            optimizer.zero_grad()
            loss.backward()  # <~
            optimizer.step()
        dist.barrier()


main()
