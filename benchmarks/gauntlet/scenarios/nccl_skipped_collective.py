"""One rank skips a reduction. Its next gradients meet the others' count of labels."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call", "mismatched_call"]
# culprits = [1]
# within = 5
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch
import torch.distributed as dist


def count_labels(labels):
    total = torch.full((), len(labels), device="cuda")
    if len(labels):  # <~
        dist.all_reduce(total)  # <~


def main():
    rank, gradient = kit.start(), kit.ones(64)
    for step in range(10_000):
        labels = range(8)
        if step == kit.WARM and rank == 1:
            kit.fault()
            labels = []
        kit.kernel(0.1)
        dist.all_reduce(gradient)
        count_labels(labels)
        gradient[0].item()


main()
