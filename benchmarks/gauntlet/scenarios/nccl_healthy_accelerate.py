"""An Accelerate job that gathers its loss and some objects, and saves its state."""

# /// expect
# kind = "none"
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.data import DataLoader


def main():
    accelerator = Accelerator()
    model = torch.nn.Linear(64, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = DataLoader(torch.randn(2400, 64), batch_size=8, shuffle=True)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        kit.kernel(0.1)
        loss = model(batch).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        accelerator.print(accelerator.gather(loss).mean().item())
    assert gather_object([accelerator.process_index]) == [0, 1, 2]
    accelerator.wait_for_everyone()
    accelerator.save_state("checkpoint")
    accelerator.end_training()


main()
