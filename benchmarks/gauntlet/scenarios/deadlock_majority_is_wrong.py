"""Three of four ranks skip a step's backward pass, and go on to a barrier that rank 0 never
sees.
"""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [1, 2, 3]
# ranks = 4
# ///
import kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    control = dist.new_group()
    for step in range(10_000):
        if step == kit.WARM and rank != 0:
            kit.fault()
            dist.barrier(control)  # <-
        train_step()


main()
