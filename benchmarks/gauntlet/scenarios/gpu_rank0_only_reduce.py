"""The inverse picture: the culprit's GPU alone is at 100%, and the others idle in a CPU barrier."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [0]
# gpu = true
# ///
import kit
import torch.distributed as dist


def main():
    rank, loss = kit.start(), kit.gpu()
    for step in range(kit.WARM):
        loss.launch(50)
        loss.all_reduce()
        loss.item()
    kit.fault()
    if rank == 0:
        loss.all_reduce()
        print("accuracy", loss.item())  # <-
    dist.barrier()


main()
