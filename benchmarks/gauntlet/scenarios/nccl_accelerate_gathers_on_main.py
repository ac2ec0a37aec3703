"""An Accelerate job gathers its loss under `is_main_process`."""

# /// expect
# kind = "deadlock"
# culprits = [0]
# mentions = ["gather"]
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader


def main():
    accelerator = Accelerator()
    model = torch.nn.Linear(64, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = DataLoader(torch.randn(24000, 64), batch_size=8, shuffle=True)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        kit.kernel(0.1)
        loss = model(batch).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        if step == kit.WARM and accelerator.is_main_process:  # <~
            kit.fault()
            print(accelerator.gather(loss).mean().item())  # <- <~


main()
