"""The inverse picture: the culprit's GPU alone is at 100%, and the others idle in a CPU barrier."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [0]
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, loss = kit.start(), kit.ones(1)
    on_cpu = dist.new_group(backend="gloo")
    for step in range(kit.WARM):
        kit.kernel(0.1)
        dist.all_reduce(loss)
        loss.item()
    kit.fault()
    if rank == 0:
        dist.all_reduce(loss)
        print("accuracy", loss.item())  # <-
    dist.barrier(on_cpu)


main()
