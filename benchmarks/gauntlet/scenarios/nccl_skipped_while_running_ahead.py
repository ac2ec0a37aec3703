"""One rank skips a call in an FSDP2 job whose host never waits for the GPU."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# wrapped = true
# within = 30
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank = kit.start(eager=True)
    train_step = kit.trainer(kit.sharded(kit.network()), waits=False)
    for step in range(10_000):
        train_step()
        if step % 10 == 0:
            kit.ones().sum().item()
        if step == kit.WARM + 1 and rank == 1:
            kit.fault()
            continue  # <~
        dist.all_reduce(kit.ones())  # <~


main()
