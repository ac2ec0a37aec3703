"""Checks that operators on one fake GPU give the CPU's results, in the order of their stream."""

import torch


def compute(device):
    numbers = torch.arange(6, device=device)
    in_place = torch.ones(6, device=device)
    in_place[::2] += numbers[:3]
    weight = torch.full((6,), 2.0, device=device, requires_grad=True)
    (weight.square() * numbers).sum().backward()
    results = (
        torch.cat([numbers, numbers * 2]),
        torch.stack([numbers, -numbers]).t().contiguous(),
        numbers.sum(),
        max(numbers),
        (numbers == 3).any(),
        numbers.to(torch.uint8),
        numbers.half() / 2,
        numbers[torch.tensor([4, 1], device=device)],
        in_place,
        weight.grad,
    )
    return [result.tolist() for result in results]


assert compute("cuda") == compute("cpu")

# The host goes on while the GPU is busy, and a result is there only when its turn has come.
count, seen = torch.zeros(1, device="cuda"), torch.cuda.Stream()
torch.cuda.synchronize()
torch.cuda._sleep(3_000_000_000)
count += 1
with torch.cuda.stream(seen):
    assert count.item() == 0
assert count.item() == 1

state = torch.get_rng_state()
torch.rand(8, device="cuda").sum().item()
assert torch.equal(torch.get_rng_state(), state)
print("all right")
