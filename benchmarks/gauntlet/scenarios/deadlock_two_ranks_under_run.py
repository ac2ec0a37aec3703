"""Two ranks, so no majority; launched by `hangwatch run`; with a secret in the source."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [1]
# or_culprits = [[0, 1]]
# ranks = 2
# wrapped = true
# ///
import kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(10_000):
        train_step()
        if step == kit.WARM and rank == 1:
            kit.fault()
            dist.broadcast_object_list([{"api_key": "canary-7f3a9c51e0"}], src=0)


main()
