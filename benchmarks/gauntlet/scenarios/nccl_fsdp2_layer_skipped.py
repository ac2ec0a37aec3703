"""A batch without images skips a sharded layer, so one rank gathers the next layer instead."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch


class Captioner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.head = torch.nn.Linear(64, 64), torch.nn.Linear(64, 8)

    def forward(self, text, images):
        if images is not None:  # <~
            text = text + self.vision(images)  # <~
        return self.head(text)  # <~


def main():
    rank, model = kit.start(), kit.sharded(Captioner().cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1000):
        text, images = torch.randn(2, 16, 64, device="cuda")
        if step == kit.WARM and rank == 1:
            kit.fault()
            images = None
        optimizer.zero_grad()
        kit.kernel(0.1)
        loss = model(text, images).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()


main()
