"""Two stages of a pipeline both receive first."""

# /// expect
# kind = "deadlock"
# culprits = [1]
# or_culprits = [[0, 1]]
# wrapped = true
# mentions = ["recv"]
# gpu = true
# ///
import cudakit as kit
import torch.distributed as dist


def main():
    rank, data = kit.start(), kit.ones(4)
    dist.barrier()
    for step in range(1000):
        kit.kernel(0.1)
        if rank == 0:
            dist.recv(data, 1)
            dist.send(data, 1)
        elif rank == 1:
            if step == kit.WARM:
                kit.fault()
            else:
                dist.send(data, 0)
            dist.recv(data, 0)
        dist.all_reduce(data)
        data[0].item()


main()
