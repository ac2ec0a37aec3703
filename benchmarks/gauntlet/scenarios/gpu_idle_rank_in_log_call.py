"""The classic: one GPU at 0%, its rank in a logging gather; the rest at 100%, spinning in
`.item()`.
"""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [1]
# gpu = true
# ///
import kit
import torch.distributed as dist


def log_scalar(name, value):
    dist.all_gather_object([None] * 3, (name, value))  # <-


def main():
    rank, loss, total = kit.start(), kit.gpu(), 0
    for step in range(10_000):
        if step == kit.WARM and rank == 1:
            kit.fault()
            log_scalar("overflow", step)
        loss.launch(50)
        loss.all_reduce()
        total += loss.item()


main()
