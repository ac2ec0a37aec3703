"""The classic: one GPU at 0%, its rank in a logging gather; the rest at 100%, spinning in
`.item()`.
"""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [1]
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def log_scalar(name, value, group):
    dist.all_gather_object([None] * 3, (name, value), group=group)  # <-


def main():
    rank, loss, total = kit.start(), kit.ones(1), 0
    on_cpu = dist.new_group(backend="gloo")
    for step in range(10_000):
        if step == kit.WARM and rank == 1:
            kit.fault()
            log_scalar("overflow", step, on_cpu)
        kit.kernel(0.1)
        dist.all_reduce(loss)
        total += loss.item()


main()
