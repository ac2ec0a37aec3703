"""Plain training with DataLoader workers, to a clean end."""

# /// expect
# kind = "none"
# ///
import kit
import torch
from torch.utils.data import DataLoader


def main():
    kit.start()
    train_step = kit.trainer()
    loader = DataLoader(torch.randn(1600, 64), batch_size=8, num_workers=2)
    for epoch in range(3):
        for batch in loader:
            train_step(batch)
    kit.finish()


main()
