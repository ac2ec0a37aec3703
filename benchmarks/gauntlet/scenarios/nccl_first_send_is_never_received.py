"""One rank sends to a peer for the first time, and that peer never receives.

With torch 2.14 the sender blocks while the pair's communicator is made. With 2.16 its GPU waits.
"""

# /// expect
# kind = "deadlock"
# culprits = [1]
# mentions = ["send"]
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(1000):
        train_step()
        if step == kit.WARM and rank == 1:
            kit.fault()
            dist.send(kit.ones(), 2)  # <~


main()
