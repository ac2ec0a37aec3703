"""Two launchers, two agents, one job: a rank on the second node skips a step after a bad loss."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [3]
# ranks = 4
# nodes = 2
# ///
import kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(kit.WARM):
        if step == kit.WARM - 1 and rank == 3:
            kit.fault()
            continue
        train_step()
    dist.all_gather_object([None] * 4, {"epoch": 0})  # <-


main()
